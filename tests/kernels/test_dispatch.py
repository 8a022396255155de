"""Kernels and tiles are chosen for the sequences that run, and for what the GPU can do."""

import functools

import jax
import jax.numpy as jnp
import pytest

import moejax_kernels as kernels
from moejax_kernels import KVCache, RaggedBatch, dispatch
from moejax_kernels.errors import BackendError
from moejax_kernels.paging import query_len
from moejax_kernels.quantization.formats import abstract_quantized
from moejax_models import presets
from moejax_models.context import KernelOptions
from moejax_models.decoder import Decoder
from moejax_models.weights.precision import Precision
from tests.support import simulate


def shaped(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def batch_of(slots, max_query_len):
    shapes = [(slots + 1,), (slots,), (slots, 256)]
    return RaggedBatch(*(shaped(*shape, dtype=jnp.int32) for shape in shapes), max_query_len)


@pytest.mark.parametrize(
    ("rows", "slots", "stated", "want"),
    [
        (8192, 128, 8192, 8192),
        (8192, 128, None, 8192),
        (512, 128, 4, 4),
        (128, 128, None, 1),
        (16, 1, 8192, 16),
    ],
)
def test_query_len(rows, slots, stated, want):
    assert query_len(batch_of(slots, stated), rows) == want


def every_attention(q, cache, index_q, index_keys, q_latent, q_rope, latents, batch):
    blocks = kernels.select_blocks(index_q, index_keys, batch, kernels.Selection())
    return (
        kernels.sparse_attention(q, cache, batch, blocks),
        kernels.paged_attention(q, cache, batch),
        kernels.latent_attention(q_latent, q_rope, latents, batch, scale=0.1),
    )


@pytest.mark.parametrize("capability", [89, 90])
@pytest.mark.parametrize("tokens", [512, 8192])
def test_a_chunk_gets_the_same_kernels_beside_idle_slots(capability, tokens):
    def launched(slots):
        arrays = [
            shaped(tokens, 64, 128),
            KVCache(*[shaped(256, 4, 128, 128)] * 2),
            shaped(tokens, 4, 128),
            shaped(256, 1, 128, 128),
            shaped(tokens, 16, 512),
            shaped(tokens, 16, 64),
            KVCache(shaped(256, 1, 128, 64), shaped(256, 1, 128, 512)),
        ]
        with simulate.launches(capability) as launches, dispatch.recording() as choices:
            jax.eval_shape(lambda *a: every_attention(*a), *arrays, batch_of(slots, tokens))
        tiles = {
            name: [options.get(key) for key in ("ROWS", "SPLITS", "num_warps")]
            for name, options in launches.items()
        }
        return choices, tiles

    choices, tiles = launched(1)
    assert launched(128) == (choices, tiles)
    assert "attend_query" not in tiles  # This is the decode kernel of sparse attention.


@pytest.mark.parametrize(
    ("format", "activations", "use"),
    [
        ("fp8-block", "unquantized", "fp8-block weights"),
        ("fp8-channel", "auto", "fp8-channel weights"),
        ("nvfp4", "auto", "nvfp4 weights"),
        ("mxfp8", "auto", "FP8 activations"),
        ("int4", "fp8", "FP8 activations"),
    ],
)
def test_a_gemm_that_converts_fp8_is_left_to_xla_on_ampere(format, activations, use):
    args = shaped(4, 128), abstract_quantized((128, 128), format)
    run = functools.partial(kernels.linear, activations=activations)
    with simulate.launches(80), dispatch.recording(dry_run=True) as choices:
        jax.eval_shape(run, *args)
        with pytest.raises(BackendError, match=f"8.9 for {use}, and this GPU has 8.0"):
            jax.eval_shape(functools.partial(run, backend="triton"), *args)
    assert [choice.backend for choice in choices] == ["xla"]


@pytest.mark.parametrize(
    ("name", "layer", "attention"),
    [
        ("qwen3-30b-a3b", 0, "attention"),
        ("deepseek-v3", 3, "latent attention"),
        ("minimax-m3", 3, "sparse attention"),
    ],
)
def test_only_what_touches_an_fp8_cache_is_left_to_xla_on_ampere(name, layer, attention):
    config, options = presets.preset(name, 1, layer), KernelOptions(kv_cache="fp8")
    model = Decoder(config, Precision().abstract, options)
    args = shaped(1, dtype=jnp.int32), batch_of(1, 1), jax.eval_shape(lambda: model.empty_cache(4))
    with simulate.launches(86), dispatch.recording(dry_run=True) as choices:
        jax.eval_shape(lambda model, *args: model(*args), model, *args)
    reasons = {c.operation: c.reason for c in choices if c.obstacles["triton"]}
    reason = "not triton: it needs compute capability 8.9 for an FP8 cache, and this GPU has 8.6"
    assert reasons == {attention: reason, "norm": reason}
