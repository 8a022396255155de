"""The GPU kernels build at real sizes, on a machine with no GPU."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import pytest

from moejax_kernels import (
    KVCache,
    RaggedBatch,
    Routing,
    Selection,
    experts,
    latent_attention,
    linear,
    paged_attention,
    route,
    select_blocks,
    select_tokens,
    sparse_attention,
    sparse_latent_attention,
)
from moejax_kernels.quantization import formats
from moejax_models import presets
from moejax_models.cache import as_floats
from moejax_models.context import KernelOptions, Step
from moejax_models.decoder import Decoder
from moejax_models.weights.precision import Precision
from tests.support import arrays, machine_code, simulate

SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}


def shaped(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def weight(format, *shape):
    return shaped(*shape) if format == "bfloat16" else formats.abstract_quantized(shape, format)


def build(capability, function, *args):
    """Compiles the Triton kernels that `function` calls, and lowers its Mosaic kernels."""
    with simulate.compiled(capability) as kernels:
        text = jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    for kernel in kernels:
        assert kernel.asm["cubin"]
        assert "ftz.bf16" not in kernel.asm["ptx"]  # Upcasting packed weights needs subnormals.
        assert not machine_code.overwritten_operands(kernel), kernel.name
        assert kernel.metadata.shared <= SHARED_MEMORY[capability], kernel.name
    return {kernel.name for kernel in kernels} | ({"mosaic"} if "mosaic_gpu" in text else set())


@pytest.mark.parametrize("capability", [89, 90, 100])
@pytest.mark.parametrize("format", ["fp8-block", "bfloat16"])
@pytest.mark.parametrize("tokens", [1, 64, 8192])
@pytest.mark.exhaustive(keep=["*-90", "64-fp8-block-*"])
def test_expert_layer(capability, format, tokens):
    def layer(x, logits, *matrices):
        return experts(x, *route(logits, Routing(top_k=8)), *matrices)

    gate, down = weight(format, 128, 768, 2048), weight(format, 128, 2048, 768)
    built = build(capability, layer, shaped(tokens, 2048), shaped(tokens, 128), gate, gate, down)
    gemm = {1: "vector_gemm", 64: "tile_gemm", 8192: "mosaic" if capability == 90 else "tile_gemm"}
    assert built & {"vector_gemm", "tile_gemm", "mosaic"} == {gemm[tokens]}


@pytest.mark.parametrize("capability", [89, 90, 100])
@pytest.mark.parametrize(
    ("format", "activations", "tokens"),
    [(f, "auto", tokens) for f in arrays.OTHER_FORMATS for tokens in (1, 8192) if f != "int4"]
    + [("mxfp4", "fp8", 1), ("mxfp4", "auto", 128), ("nvfp4", "fp8", 64), ("int4", "auto", 128)]
    + [("fp8-channel", "unquantized", 1), ("fp8-tensor", "fixed", 8192)],
)
@pytest.mark.exhaustive(
    keep=["*-1-90", "*-64-90", "*-128-*", "fp8-*-90", "mxfp4-*-90", "mxfp8-*-1-*"]
)
def test_the_other_formats(capability, format, activations, tokens):
    """At gpt-oss's sizes, where the last step is partial."""
    matrix = weight(format, 32, 2880, 2880)
    if activations == "fixed":
        matrix = dataclasses.replace(matrix, input_scale=shaped(32, 1, 1, dtype=jnp.float32))
        activations = "fp8"
    layer = functools.partial(experts, activations=activations, backend="triton")
    chosen = shaped(tokens, 4, dtype=jnp.int32), shaped(tokens, 4)
    built = build(capability, layer, shaped(tokens, 2880), *chosen, matrix, matrix, matrix)
    assert built & {"vector_gemm", "tile_gemm", "mosaic"}


@pytest.mark.parametrize(
    ("capability", "format", "tokens"), [(80, "int4", 1), (80, "mxfp8", 64), (86, "mxfp4", 64)]
)
def test_packed_weights_need_no_fp8_hardware(capability, format, tokens):
    layer = functools.partial(linear, activations="unquantized")
    built = build(capability, layer, shaped(tokens, 2048), weight(format, 4096, 2048))
    assert ("vector_gemm" if tokens == 1 else "tile_gemm") in built


@pytest.mark.parametrize(
    ("tokens", "gemm"), [(1, "vector_gemm"), (17, "tile_gemm"), (8192, "mosaic")]
)
def test_linear(tokens, gemm):
    assert gemm in build(90, linear, shaped(tokens, 2048), weight("fp8-block", 4096, 2048))


@pytest.mark.parametrize("capability", [89, 90, 100])
@pytest.mark.parametrize(("tokens", "sequences"), [(1, 1), (64, 64), (8192, 4)])
def test_attention(capability, tokens, sequences):
    shapes = [(sequences + 1,), (sequences,), (sequences, 64)]
    batch = RaggedBatch(*(shaped(*shape, dtype=jnp.int32) for shape in shapes))
    cache = KVCache(*[shaped(512, 4, 128, 128)] * 2)
    built = build(capability, paged_attention, shaped(tokens, 32, 128), cache, batch)
    assert ("mosaic" if (capability, tokens) == (90, 8192) else "attend_pages") in built


@pytest.mark.parametrize(
    ("capability", "tokens", "query_len", "cache_dtype"),
    [
        (89, 1, 1, "bfloat16"),
        (89, 512, 512, "bfloat16"),
        (90, 64, 1, "float8_e4m3fn"),
        (90, 512, 512, "bfloat16"),
    ],
)
def test_attention_with_heads_of_256(capability, tokens, query_len, cache_dtype):
    shapes = [(65,), (64,), (64, 64)]
    batch = RaggedBatch(*(shaped(*shape, dtype=jnp.int32) for shape in shapes), query_len)
    scales = None if cache_dtype == "bfloat16" else shaped(2, dtype=jnp.float32)
    cache = KVCache(*[shaped(512, 2, 128, 256, dtype=cache_dtype)] * 2, scales)
    built = build(capability, paged_attention, shaped(tokens, 16, 256), cache, batch)
    assert "attend_pages" in built


@pytest.mark.parametrize(("capability", "tokens"), [(89, 8192), (90, 1), (90, 8192)])
@pytest.mark.exhaustive(keep=["90-*"])
def test_a_delta_net_layer(capability, tokens):
    precision = Precision(quantize="fp8-block")
    model = Decoder(presets.preset("qwen3.5-35b-a3b", 1), precision.abstract, KernelOptions())
    count = 1 if tokens == 1 else 128
    shapes = [(count + 1,), (count,), (count, 64)]
    batch = RaggedBatch(*(shaped(*shape, dtype=jnp.int32) for shape in shapes), tokens)
    (state,) = jax.eval_shape(lambda: model.empty_cache(1, 128))

    def layer(attention, x, state, batch):
        return attention(x, state, Step.of(batch, tokens))

    built = build(capability, layer, model.layers[0].attention, shaped(tokens, 2048), state, batch)
    own = {"step_tokens"} if tokens == 1 else {"solve_chunks", "scan_chunks"}
    assert built >= {"convolve_tiles", *own}


@pytest.mark.parametrize(
    ("capability", "tokens", "heads", "cache_dtype"),
    [
        (89, 64, 128, "bfloat16"),
        (100, 64, 128, "bfloat16"),
        (90, 64, 16, "bfloat16"),
        (90, 8192, 80, "bfloat16"),
        (90, 64, 128, "float8_e4m3fn"),
    ],
)
def test_latent_attention(capability, tokens, heads, cache_dtype):
    batch = RaggedBatch(*(shaped(*shape, dtype=jnp.int32) for shape in [(65,), (64,), (64, 64)]))
    scales = None if cache_dtype == "bfloat16" else shaped(2, dtype=jnp.float32)
    cache = KVCache(*(shaped(512, 1, 128, n, dtype=cache_dtype) for n in (64, 512)), scales)
    attend = functools.partial(latent_attention, scale=0.1)
    queries = [shaped(tokens, heads, n) for n in (512, 64)]
    assert "attend_latents" in build(capability, attend, *queries, cache, batch)


@pytest.mark.parametrize(
    ("name", "first_layer", "tokens", "capability"),
    [(*layer, n, 90) for layer in (("gpt-oss-20b", 0), ("deepseek-v3", 3)) for n in (1, 8192)]
    + [("qwen3-30b-a3b", 0, 16, capability) for capability in (89, 100)]
    + [("qwen3-30b-a3b", 0, 64, 80)]
    + [(name, 1, 1, 90) for name in ("minimax-m2", "glm-4.7-flash")],
)
@pytest.mark.exhaustive(keep=["qwen3*", "gpt-oss*-1-90", "glm*"])
def test_a_whole_layer(name, first_layer, tokens, capability):
    """Windows, sinks, biases and sizes that are no multiple of 128; latents and routing groups."""
    precision = Precision(quantize="fp8-block" if capability >= 89 else None)
    options = KernelOptions(kv_cache="fp8" if tokens == 16 else "auto")
    model = Decoder(presets.preset(name, 1, first_layer), precision.abstract, options)
    batch = RaggedBatch(*(shaped(*shape, dtype=jnp.int32) for shape in [(2,), (1,), (1, 64)]))
    cache = jax.eval_shape(lambda: as_floats(model.empty_cache(64)))
    args = shaped(tokens, dtype=jnp.int32), batch, cache
    built = build(capability, lambda model, *args: model(*args), model, *args)
    assert built >= {"add_and_norm", "norm_rope_and_store", "top_experts"}
    assert built & {"attend_pages", "attend_latents", "mosaic"}
    assert ("vector_gemm" if tokens == 1 else "sum_rows") in built


@pytest.mark.parametrize(
    ("capability", "tokens", "name"),
    [(90, 8192, "mosaic"), *((c, tokens, "triton") for c in (89, 90, 100) for tokens in (1, 8192))],
)
def test_sparse_attention(capability, tokens, name):
    def layer(q, index_q, cache, index_keys, batch):
        blocks = select_blocks(index_q, index_keys, batch, Selection(), backend=name)
        return sparse_attention(q, cache, batch, blocks, backend=name)

    batch = RaggedBatch(*(shaped(*shape, dtype=jnp.int32) for shape in [(2,), (1,), (1, 1024)]))
    caches = KVCache(*[shaped(1024, 4, 128, 128)] * 2), shaped(1024, 1, 128, 128)
    queries = shaped(tokens, 64, 128), shaped(tokens, 4, 128)
    built = build(capability, layer, *queries, *caches, batch)
    attend = "attend_query" if tokens == 1 else "attend_blocks"
    assert built >= ({"mosaic"} if name == "mosaic" else {"score_blocks", "keep_best", attend})


@pytest.mark.parametrize(
    ("tokens", "sequences", "name"), [(8192, 1, "triton"), (32, 32, "triton"), (8192, 1, "mosaic")]
)
def test_token_sparse_attention(tokens, sequences, name):
    def layer(index, queries, cache, batch):
        chosen = select_tokens(*index, batch, 2048)
        return sparse_latent_attention(*queries, cache, batch, chosen, scale=0.1, backend=name)

    shapes = [(sequences + 1,), (sequences,), (sequences, 256)]
    batch = RaggedBatch(*(shaped(*shape, dtype=jnp.int32) for shape in shapes))
    index = shaped(tokens, 64, 128), shaped(tokens, 64, dtype=jnp.float32), shaped(512, 1, 128, 128)
    cache = KVCache(*(shaped(512, 1, 128, n) for n in (64, 512)))
    built = build(90, layer, index, [shaped(tokens, 128, n) for n in (512, 64)], cache, batch)
    attend = "mosaic" if name == "mosaic" else "attend_tokens"
    assert built >= {"score_tokens", "keep_best_tokens", attend}


def test_the_search_for_overwritten_operands_finds_one():
    code = [
        "HGMMA.64x16x16 R24, R4, gdesc[UR4], R24, gsb0",
        "WARPGROUP.DEPBAR.LE gsb0, 0x1",
        "LDS.64 R6, [R2]",
    ]
    assert list(machine_code.overwrites_in(code)) == code[2:]
    assert not list(machine_code.overwrites_in([text.replace("0x1", "0x0") for text in code]))
