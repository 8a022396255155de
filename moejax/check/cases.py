"""Small calls that together launch every kernel, each with its reference and error bound."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.random import Generator

import moejax_kernels as kernels
from moejax_kernels import testing
from moejax_kernels.gemm.xla import as_dense
from moejax_kernels.ops.add_norm import add_norm
from moejax_kernels.ops.add_norm import reference as norm_reference
from moejax_kernels.ops.attention import reference as attention_reference
from moejax_kernels.ops.block_select import reference as selection_reference
from moejax_kernels.ops.causal_conv import reference as conv_reference
from moejax_kernels.ops.delta_rule import reference as delta_reference
from moejax_kernels.ops.experts import reference as experts_reference
from moejax_kernels.ops.linear import ColumnSlice
from moejax_kernels.ops.linear import reference as linear_reference
from moejax_kernels.ops.mla import reference as latent_reference
from moejax_kernels.ops.mla_heads import latent_heads
from moejax_kernels.ops.mla_heads import reference as expanded_reference
from moejax_kernels.ops.qk_rope import HeadGroup, RopeAngles, qk_rope
from moejax_kernels.ops.qk_rope import reference as heads_reference
from moejax_kernels.ops.routing import reference as routing_reference
from moejax_kernels.ops.sparse_attention import reference as sparse_reference
from moejax_kernels.ops.sparse_mla import reference as sparse_latent_reference
from moejax_kernels.ops.token_select import reference as token_reference
from moejax_kernels.quantization.folding import fold_scales
from moejax_kernels.quantization.formats import Weight
from moejax_models.cache import PAGE_SIZE

_FOLDED = "folded mxfp8"
FORMATS = ("bfloat16", "fp8-block", "fp8-channel", "fp8-tensor", "mxfp8", "mxfp4", "nvfp4", "int4")
_TOKENS = (1, 24, 640)  # One for each kind of GEMM kernel: GEMV, small tiles and large tiles.
# For each phase, the new tokens and the lengths of some sequences, one of which is idle.
_PHASES = {"decode": ([1, 0, 1], [700, 0, 130]), "prefill": ([300, 0, 20], [700, 0, 20])}
_FEW_QUERIES = _PHASES | {"prefill": ([30, 0, 20], [700, 0, 20])}  # For slow references.
_ATTENTION_BOUND = 5e-3  # Rounding the output to bfloat16 costs 1.7e-3, and the weights as much.


class Case(NamedTuple):
    """`run(*inputs)` must give `expected`, within a relative L2 error of `bound`."""

    run: Callable[..., Any]
    inputs: tuple[Any, ...]
    expected: np.ndarray
    bound: float


def cases() -> Iterator[tuple[str, Callable[[Generator], Case]]]:
    """Each case's name, and the function that draws its inputs."""
    bind = functools.partial
    for format in (*FORMATS, _FOLDED):
        for tokens in _TOKENS:
            yield f"experts, {format}, T={tokens}", bind(_experts, format, tokens)
    for format in ("fp8-block", "mxfp8", _FOLDED, "int4"):
        for tokens in _TOKENS:
            yield f"linear, {format}, T={tokens}", bind(_linear, format, tokens)
    yield "routing, softmax", bind(_routing, kernels.Routing(top_k=8))
    grouped = kernels.Routing(top_k=8, scoring="sigmoid", groups=8, top_groups=4)
    yield "routing, sigmoid in groups", bind(_routing, grouped)
    yield "residual add, norm and router", _add_norm
    yield "query and key norm, RoPE and cache write", _heads
    for phase in _PHASES:
        yield f"attention, {phase}", bind(_attention, phase, False)
        yield f"attention, {phase}, FP8 cache, window and sinks", bind(_attention, phase, True)
        yield f"latent attention, {phase}", bind(_latent_attention, phase)
        yield f"block selection, {phase}", bind(_block_selection, phase)
        yield f"sparse attention, {phase}", bind(_sparse_attention, phase, False)
        yield f"sparse attention, {phase}, FP8 cache", bind(_sparse_attention, phase, True)
        yield f"token selection, {phase}", bind(_token_selection, phase)
        yield f"sparse latent attention, {phase}", bind(_sparse_latent_attention, phase, 64)
        yield f"causal convolution, {phase}", bind(_convolution, phase)
        yield f"delta rule, {phase}", bind(_delta_rule, phase)
    yield "attention, decode, heads of 256", bind(_attention, "decode", False, width=256)
    yield "attention, long prefill", bind(_attention, "prefill", False, heads=64)
    yield (
        "attention, long prefill, FP8 cache and window",
        bind(_attention, "prefill", True, heads=64),
    )
    yield "latent attention, decode, 64 heads", bind(_latent_attention, "decode", heads=64)
    yield "latent attention, expanded", bind(_latent_heads, 520, "bfloat16")
    yield "latent attention, absorbed, FP8 weights", bind(_latent_heads, 3, "fp8-block")
    yield "sparse latent attention, 16 heads", bind(_sparse_latent_attention, "decode", 16)
    forwards = {
        "experts": bind(_experts, "bfloat16", _TOKENS[-1]),
        "attention": bind(_attention, "prefill", False),
        "sparse attention": bind(_sparse_attention, "prefill", False),
    }
    for name, forward in forwards.items():
        yield f"{name}, backward", bind(_backward, forward)


def _backward(forward: Callable[[Generator], Case], rng: Generator) -> Case:
    """A case's gradients by its bfloat16 inputs. The reference is `xla` in float32."""
    case = forward(rng)
    leaves, structure = jax.tree.flatten(case.inputs)
    places = [n for n, leaf in enumerate(leaves) if leaf.dtype == jnp.bfloat16]
    cotangent = testing.normal(rng, case.expected.shape, "bfloat16")

    def run(*arrays: jax.Array, backend: str = "auto") -> jax.Array:
        def objective(arrays: tuple[jax.Array, ...]) -> jax.Array:
            inputs = dict(enumerate(leaves)) | dict(zip(places, arrays, strict=True))
            out = case.run(*jax.tree.unflatten(structure, inputs.values()), backend=backend)
            return (out.astype(jnp.float32) * cotangent).sum()

        return jnp.concatenate([gradient.ravel() for gradient in jax.grad(objective)(arrays)])

    arrays = tuple(leaves[n] for n in places)
    reference = jax.jit(functools.partial(run, backend="xla"))
    return Case(run, arrays, np.asarray(reference(*(a.astype("float32") for a in arrays))), 1e-2)


def _weight(rng: Generator, shape: tuple[int, ...], format: str) -> Weight:
    if format == _FOLDED:
        return fold_scales(testing.weight(rng, shape, "mxfp8"))
    return testing.weight(rng, shape, format)


def _linear(format: str, tokens: int, rng: Generator) -> Case:
    x, weight = testing.tokens(rng, tokens, 512, format), _weight(rng, (256, 512), format)
    fp8 = "fp8" in format  # By default, the 8-bit formats round their inputs to FP8.
    expected = linear_reference.linear(x, weight, fp8)
    # With FP8 activations, an input on a rounding boundary may round the other way.
    return Case(kernels.linear, (x, weight), expected, 1e-2 if fp8 else 4e-3)


def _experts(format: str, tokens: int, rng: Generator) -> Case:
    x = testing.tokens(rng, tokens, 512, format)
    ids = np.argsort(rng.random((tokens, 8)))[:, :2].astype(np.int32)
    weights = rng.random((tokens, 2), np.float32)
    gate, up = (_weight(rng, (8, 256, 512), format) for _ in range(2))
    down = _weight(rng, (8, 512, 256), format)
    fp8 = "fp8" in format
    expected = experts_reference.experts(x, ids, weights, gate, up, down, fp8)
    return Case(kernels.experts, (x, ids, weights, gate, up, down), expected, 2e-2 if fp8 else 8e-3)


def _routing(rule: kernels.Routing, rng: Generator) -> Case:
    """Compares the matrix [T, E] of each expert's weight for each token."""
    logits = rng.standard_normal((24, 128), np.float32)
    expected = np.zeros_like(logits)
    np.put_along_axis(expected, *routing_reference.route(logits, rule), axis=1)

    def run(logits: jax.Array) -> jax.Array:
        ids, weights = kernels.route(logits, rule)
        return jnp.put_along_axis(jnp.zeros_like(logits), ids, weights, axis=1, inplace=False)

    return Case(run, (logits,), expected, 1e-5)


def _add_norm(rng: Generator) -> Case:
    x, branch = testing.normal(rng, (2, 4, 512), "bfloat16")
    gain = testing.normal(rng, (512,), "bfloat16")
    router = testing.weight(rng, (128, 512), "bfloat16")
    stream = norm_reference.add(x, [branch], 1.0)
    normed = norm_reference.rms_norm(stream, gain, 1e-6, 0.0)
    expected = np.hstack([stream, normed, normed @ linear_reference.matrix(router).T])

    def run(x: jax.Array, branch: jax.Array, gain: jax.Array, router: jax.Array) -> jax.Array:
        parts = add_norm(x, [branch], gain, scale=1.0, eps=1e-6, offset=0.0, router=(router, None))
        return jnp.hstack(jax.tree.leaves(parts))

    return Case(run, (x, branch, gain, router), expected, 5e-3)


def _heads(rng: Generator) -> Case:
    """One sequence fills a page. The result is its queries, and then its keys from that page."""
    x = jnp.asarray(testing.normal(rng, (PAGE_SIZE, 6 * 128), "bfloat16"))
    gain = jnp.asarray(testing.normal(rng, (128,), "bfloat16"))
    pages = jnp.zeros((2, 2, PAGE_SIZE, 128), jnp.bfloat16)
    parts = [
        HeadGroup(ColumnSlice(x, 0, 4 * 128), 128, gain, rope=True),
        HeadGroup(ColumnSlice(x, 4 * 128, 2 * 128), 128, gain, rope=True, pages=pages),
    ]
    angles = rng.uniform(0, 7, (PAGE_SIZE, 64)).astype(np.float32)
    batch = testing.ragged_batch(rng, [PAGE_SIZE], [PAGE_SIZE], PAGE_SIZE)
    expected = np.hstack([heads_reference.finish(part, angles, False, 1e-6, 0.0) for part in parts])

    def run(parts: list[HeadGroup], angles: jax.Array, batch: kernels.RaggedBatch) -> jax.Array:
        rotation = RopeAngles(jnp.cos(angles), jnp.sin(angles), interleaved=False)
        q, pages = qk_rope(parts, rotation, batch, eps=1e-6, offset=0.0)
        return jnp.hstack([q, pages[1].swapaxes(0, 1)])

    return Case(run, (parts, angles, batch), expected, 5e-3)


def _attention(phase: str, extras: bool, rng: Generator, heads: int = 16, width: int = 128) -> Case:
    counts, lengths = _PHASES[phase]
    batch = testing.ragged_batch(rng, counts, lengths, PAGE_SIZE)
    cache, keys, values = testing.random_cache(rng, batch, (2, PAGE_SIZE, width), fp8=extras)
    queries = [testing.normal(rng, (count, heads, width), "bfloat16") for count in counts]
    sinks = rng.standard_normal(heads, np.float32)
    options: dict[str, Any] = {"window": 128, "sinks": sinks} if extras else {}
    expected = [
        attention_reference.attend(q, k, v, 0.1, **options)
        for q, k, v in zip(queries, keys, values, strict=True)
        if len(q)
    ]
    run = functools.partial(kernels.paged_attention, scale=0.1, **options)
    return Case(run, (np.vstack(queries), cache, batch), np.vstack(expected), _ATTENTION_BOUND)


def _convolution(phase: str, rng: Generator) -> Case:
    x = testing.normal(rng, (sum(_PHASES[phase][0]), 512), "bfloat16")
    weight, recent = (testing.normal(rng, shape, "bfloat16") for shape in [(512, 4), (3, 3, 512)])

    def run(x: jax.Array, recent: jax.Array, batch: kernels.RaggedBatch) -> Any:
        return jax.tree.leaves(kernels.causal_conv([x], [jnp.asarray(weight)], [recent], batch))

    def reference(x: np.ndarray, recent: np.ndarray) -> Any:
        return conv_reference.convolve(x, weight, recent)

    return _recurrence(phase, run, reference, [x], recent, rng)


def _delta_rule(phase: str, rng: Generator) -> Case:
    rows = sum(_PHASES[phase][0])
    q, k, v = (testing.normal(rng, (rows, heads, 128), "bfloat16") for heads in (2, 2, 4))
    beta, fading = rng.random((2, rows, 4), np.float32)
    run = functools.partial(kernels.gated_delta_rule, scale=1.0)
    reference = functools.partial(delta_reference.delta_rule, scale=1.0)
    memory = testing.normal(rng, (3, 4, 128, 128), "float32") / 32
    return _recurrence(phase, run, reference, [q, k, v, -fading / 16, beta], memory, rng)


def _recurrence(
    phase: str, run: Callable[..., Any], reference: Callable[..., Any], tokens: list[np.ndarray],
    state: np.ndarray, rng: Generator,
) -> Case:  # fmt: skip
    """Compares an operation's outputs and each slot's new state, end to end in one vector."""
    counts, lengths = _PHASES[phase]
    batch = testing.ragged_batch(rng, counts, lengths, PAGE_SIZE)
    outputs, after = [], state.astype(np.float64)
    for slot in np.flatnonzero(counts):
        own = (array[sum(counts[:slot]) :][: counts[slot]] for array in tokens)
        out, after[slot] = reference(*own, after[slot] * (lengths[slot] > counts[slot]))
        outputs.append(out.ravel())

    def flat(*inputs: Any) -> jax.Array:
        return jnp.concatenate([result.ravel() for result in run(*inputs)])

    expected = np.concatenate([*outputs, after.ravel()])
    return Case(flat, (*tokens, state, batch), expected, _ATTENTION_BOUND)


def _latent_attention(phase: str, rng: Generator, heads: int = 16) -> Case:
    counts, lengths = _PHASES[phase]
    batch = testing.ragged_batch(rng, counts, lengths, PAGE_SIZE)
    q_latent, latents, q_rope, keys = (
        [testing.normal(rng, (size, each, width), "bfloat16") for size in sizes]
        for width in (512, 64)
        for sizes, each in ((counts, heads), (lengths, 1))
    )
    cache = kernels.KVCache(*(testing.paged(part, batch, PAGE_SIZE) for part in (keys, latents)))
    expected = [
        latent_reference.attend(q_latent[i], q_rope[i], keys[i][:, 0], latents[i][:, 0], 0.05)
        for i in np.flatnonzero(counts)
    ]
    inputs = np.vstack(q_latent), np.vstack(q_rope), cache, batch
    run = functools.partial(kernels.latent_attention, scale=0.05)
    return Case(run, inputs, np.vstack(expected), _ATTENTION_BOUND)


def _latent_heads(new: int, format: str, rng: Generator) -> Case:
    """One sequence. Its latents are expanded for many `new` tokens, and absorbed for few."""
    batch = testing.ragged_batch(rng, [new], [700], PAGE_SIZE)
    q_nope, q_rope = (testing.normal(rng, (new, 2, width), "bfloat16") for width in (128, 64))
    keys, latents = (testing.normal(rng, (700, 1, width), "bfloat16") for width in (64, 512))
    up = testing.weight(rng, (2, 256, 512), format)
    cache = kernels.KVCache(*(testing.paged([part], batch, PAGE_SIZE) for part in (keys, latents)))
    dense = np.asarray(as_dense(up))
    expected = expanded_reference.attend(q_nope, q_rope, dense, keys[:, 0], latents[:, 0], 0.05)
    run = functools.partial(latent_heads, scale=0.05)
    return Case(run, (q_nope, q_rope, up, cache, batch), expected, _ATTENTION_BOUND)


def _block_selection(phase: str, rng: Generator) -> Case:
    """Queries and keys are small integers, so every score is exact and the blocks must match."""
    counts, lengths = _PHASES[phase]
    batch, rule = testing.ragged_batch(rng, counts, lengths, PAGE_SIZE), kernels.Selection(top_k=3)
    q = rng.integers(-8, 9, (sum(counts), 4, 128)).astype(jnp.bfloat16)
    keys = [rng.integers(-8, 9, (length, 1, 128)).astype(jnp.bfloat16) for length in lengths]
    expected = np.full((len(q), 4, rule.top_k), -1)
    for row, sequence, position in testing.rows(counts, lengths):
        scores = selection_reference.block_scores(q[row], keys[sequence][:, 0], position, PAGE_SIZE)
        for head in range(4):
            blocks = selection_reference.top_blocks(scores[head], rule)
            expected[row, head, : len(blocks)] = blocks
    run = functools.partial(kernels.select_blocks, selection=rule)
    return Case(run, (q, testing.paged(keys, batch, PAGE_SIZE), batch), expected, 0.0)


def _token_selection(phase: str, rng: Generator) -> Case:
    """The inputs are small integers, so every score is exact and the tokens must match."""
    counts, lengths = _FEW_QUERIES[phase]
    batch = testing.ragged_batch(rng, counts, lengths, PAGE_SIZE)
    q = rng.integers(-4, 5, (sum(counts), 64, 128)).astype(jnp.bfloat16)
    weights = rng.integers(-4, 5, q.shape[:2]).astype(np.float32)
    keys = [rng.integers(-4, 5, (length, 1, 128)).astype(jnp.bfloat16) for length in lengths]
    expected = np.empty((len(q), 100), np.int32)
    for row, sequence, position in testing.rows(counts, lengths):
        seen = keys[sequence][: position + 1, 0]
        scores = token_reference.token_scores(q[row], weights[row], seen)
        expected[row] = token_reference.top_tokens(scores, 100)
    run = functools.partial(kernels.select_tokens, top_k=100)
    return Case(run, (q, weights, testing.paged(keys, batch, PAGE_SIZE), batch), expected, 0.0)


def _sparse_latent_attention(phase: str, heads: int, rng: Generator) -> Case:
    """Each query gets 300 random positions, of which those after its own are empty."""
    counts, lengths = _FEW_QUERIES[phase]
    batch = testing.ragged_batch(rng, counts, lengths, PAGE_SIZE)
    q_latent, q_rope = (testing.normal(rng, (sum(counts), heads, n), "bfloat16") for n in (512, 64))
    parts = [[testing.normal(rng, (n, 1, d), "bfloat16") for n in lengths] for d in (64, 512)]
    cache = kernels.KVCache(
        testing.paged(parts[0], batch, PAGE_SIZE), testing.paged(parts[1], batch, PAGE_SIZE)
    )
    tokens = np.argsort(rng.random((len(q_latent), max(lengths))))[:, :300].astype(np.int32)
    expected = np.empty(q_latent.shape, np.float32)
    for row, sequence, position in testing.rows(counts, lengths):
        keys, latents = (part[sequence][: position + 1, 0] for part in parts)
        expected[row] = sparse_latent_reference.attend(
            q_latent[row], q_rope[row], keys, latents, tokens[row], 0.05
        )
    run = functools.partial(kernels.sparse_latent_attention, scale=0.05)
    return Case(run, (q_latent, q_rope, cache, batch, tokens), expected, _ATTENTION_BOUND)


def _sparse_attention(phase: str, fp8: bool, rng: Generator) -> Case:
    """Each query reads its own block and, where there is one, a random earlier block."""
    counts, lengths = _PHASES[phase]
    batch = testing.ragged_batch(rng, counts, lengths, PAGE_SIZE)
    cache, keys, values = testing.random_cache(rng, batch, (2, PAGE_SIZE, 128), fp8=fp8)
    q = testing.normal(rng, (sum(counts), 32, 128), "bfloat16")
    blocks, expected = np.empty((len(q), 2, 2), np.int32), np.empty(q.shape, np.float32)
    for row, sequence, position in testing.rows(counts, lengths):
        own = position // PAGE_SIZE
        blocks[row] = [[own, rng.integers(own) if own else -1] for _ in range(2)]
        k, v = keys[sequence][: position + 1], values[sequence][: position + 1]
        expected[row] = sparse_reference.attend(q[row], k, v, blocks[row], PAGE_SIZE, 0.1)
    run = functools.partial(kernels.sparse_attention, scale=0.1)
    return Case(run, (q, cache, batch, blocks), expected, _ATTENTION_BOUND)
