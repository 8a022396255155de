"""Token scoring, top-k and sparse latent attention, against their NumPy references."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moejax_kernels import (
    KVCache,
    RaggedBatch,
    dispatch,
    select_tokens,
    sparse_latent_attention,
    testing,
    token_scores,
    top_tokens,
)
from moejax_kernels.ops import token_select
from moejax_kernels.ops.sparse_mla import reference as attention_reference
from moejax_kernels.ops.token_select import reference
from moejax_kernels.paging import CHUNK
from moejax_models import presets
from tests.support import simulate
from tests.support.errors import refused

GPU_BACKENDS = ["triton"]
PAGE, PADDING = 64, 2
# The new tokens and the lengths of some sequences, one of which is idle.
PHASES = {"decode": ([1, 0, 1], [150, 0, 7]), "prefill": ([9, 0, 4], [100, 0, 4])}


def index_inputs(rng, phase, heads):
    """Small integers, so that every score is exact. Also returns each row's scores."""
    counts, lengths = PHASES[phase]
    batch = testing.ragged_batch(rng, counts, lengths, PAGE)
    q = rng.integers(-4, 5, (sum(counts) + PADDING, heads, 32)).astype(jnp.bfloat16)
    weights = rng.integers(-4, 5, q.shape[:2]).astype(np.float32)
    keys = [rng.integers(-4, 5, (n, 1, 32)).astype(jnp.bfloat16) for n in lengths]
    want = np.full((len(q), batch.page_table.shape[1] * PAGE), -np.inf, np.float32)
    for row, sequence, position in testing.rows(counts, lengths):
        seen = keys[sequence][: position + 1, 0]
        want[row, : position + 1] = reference.token_scores(q[row], weights[row], seen)
    return (jnp.asarray(q), jnp.asarray(weights), testing.paged(keys, batch, PAGE), batch), want


@pytest.mark.parametrize(("phase", "heads"), [("decode", 5), ("prefill", 64)])
def test_scores(rng, backend, phase, heads):
    inputs, want = index_inputs(rng, phase, heads)
    got = jax.jit(functools.partial(token_scores, backend=backend))(*inputs)
    np.testing.assert_array_equal(got, want)


def test_selection_in_parts_with_forced_and_banned_tokens(rng, backend, monkeypatch):
    monkeypatch.setattr(token_select, "SCORED_ROWS", 4)
    inputs, scores = index_inputs(rng, "prefill", 20)
    prefer = rng.choice(np.int8([-1, 0, 1]), (3, scores.shape[1]), p=[0.5, 0.45, 0.05])
    for row, sequence, position in testing.rows(*PHASES["prefill"]):
        scores[row, np.flatnonzero(prefer[sequence, : position + 1] > 0)] = np.inf
        scores[row, np.flatnonzero(prefer[sequence, :position] < 0)] = -np.inf
    select = functools.partial(select_tokens, top_k=12, backend=backend)
    got = jax.jit(select)(*inputs, prefer=prefer)
    np.testing.assert_array_equal(got, [reference.top_tokens(row, 12) for row in scores])


@pytest.mark.parametrize("top_k", [1, 13, 400])
def test_top_k_of_rows_that_are_hard_to_narrow(rng, backend, top_k):
    """Triton takes 32 candidates for 13 tokens, and the periodic rows put the best in few lanes."""
    noise, key = rng.standard_normal(300), np.arange(300)
    rows = [
        noise,
        -np.abs(noise),
        key,
        -key,
        noise + 9 * (key % 32 < 6),
        (key % 32 < 6) * (1 + key // 280),
        np.zeros(300) * np.sign(noise),
        noise.round(),
        noise * 1e38,
        np.where(key % 41, -np.inf, noise),
        np.where(key % 9, noise, [np.nan, -np.nan, np.inf] * 100),
        np.full(300, -np.inf),
    ]
    with np.errstate(over="ignore"):
        scores = np.float32([*rows, noise, noise, noise])
    lengths = [290] * len(rows) + [13, 5]  # The last row is padding.
    count = len(lengths)
    batch = RaggedBatch(jnp.arange(count + 1), jnp.int32(lengths), jnp.zeros((count, 1), "int32"))
    want = [
        reference.top_tokens(row[:n], top_k) for row, n in zip(scores, [*lengths, 0], strict=True)
    ]
    got = jax.jit(functools.partial(top_tokens, top_k=top_k, backend=backend))(scores, batch)
    np.testing.assert_array_equal(got, want)


def attention_inputs(rng, phase, heads, dtype="bfloat16", fp8=False):
    """Tokens in any order, some of them empty, and none for the last query. Also the result."""
    counts, lengths = PHASES[phase]
    batch, rows = testing.ragged_batch(rng, counts, lengths, PAGE), sum(counts) + PADDING
    stored, scales = ("float8_e4m3fn", (0.7, 3.0)) if fp8 else (dtype, (1, 1))
    parts = [[testing.normal(rng, (n, 1, width), stored) for n in lengths] for width in (64, 128)]
    pages = (testing.paged(part, batch, PAGE) for part in parts)
    cache = KVCache(*pages, jnp.array(scales) if fp8 else None)
    q_latent, q_rope = (testing.normal(rng, (rows, heads, width), dtype) for width in (128, 64))
    tokens = np.int32([rng.permutation(160)[:140] - 5 for _ in range(rows)])
    tokens[-PADDING - 1] = -1
    want = np.zeros(q_latent.shape, np.float32)
    for row, sequence, position in testing.rows(counts, lengths):
        seen = (
            part[sequence][: position + 1, 0].astype(np.float32) * scale
            for part, scale in zip(parts, scales, strict=True)
        )
        want[row] = attention_reference.attend(q_latent[row], q_rope[row], *seen, tokens[row], 0.1)
    return (q_latent, q_rope, cache, batch, tokens), want


@pytest.mark.parametrize(
    ("phase", "heads", "fp8"), [("decode", 5, False), ("prefill", 80, False), ("decode", 64, True)]
)
def test_attention(rng, backend, phase, heads, fp8):
    inputs, want = attention_inputs(rng, phase, heads, fp8=fp8)
    got = jax.jit(functools.partial(sparse_latent_attention, scale=0.1, backend=backend))(*inputs)
    assert testing.error(got, want) < 5e-3  # Rounding the output to bfloat16 costs 1.7e-3.
    assert not np.asarray(got[-PADDING - 1 :]).any()


@pytest.mark.parametrize("place", ["interpreted", pytest.param("card", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("phase", "heads"), [("decode", 128), ("prefill", 64)])
def test_attention_on_mosaic(rng, phase, heads, place, capfd):
    inputs, want = attention_inputs(rng, phase, heads)
    attend = functools.partial(sparse_latent_attention, scale=0.1, backend="mosaic")
    machine = simulate.interpreted() if place == "interpreted" else contextlib.nullcontext()
    with machine, dispatch.recording() as choices:
        got = np.asarray(jax.jit(attend)(*inputs))
    assert [choice.backend for choice in choices] == ["mosaic"]
    assert "RACE DETECTED" not in capfd.readouterr().out
    assert testing.error(got, want) < 5e-3
    assert not got[-PADDING - 1 :].any()


def test_attention_in_float32(rng):
    inputs, want = attention_inputs(rng, "prefill", 3, "float32")
    got = jax.jit(functools.partial(sparse_latent_attention, scale=0.1))(*inputs)
    assert testing.error(got, want) < 1e-5


def test_the_gradient_of_the_scores(rng, backend):
    """The scores are linear in the weights, and homogeneous in the queries and in the keys."""
    (*arrays, batch), want = index_inputs(rng, "prefill", 16)
    cotangent = np.where(np.isfinite(want), rng.uniform(0, 1, want.shape), 0) * np.sign(want)

    def objective(arrays):
        scores = token_scores(*arrays, batch, backend=backend)
        return jnp.where(cotangent != 0, scores * cotangent, 0).sum()

    total = (np.where(np.isfinite(want), want, 0) * cotangent).sum()
    for array, gradient in zip(arrays, jax.jit(jax.grad(objective))(arrays), strict=True):
        product = np.nan_to_num(np.float32(array)) * np.float32(gradient)
        assert product.sum() == pytest.approx(total, rel=4e-3)


def test_the_scratch_of_selection_grows_with_the_context_as_the_memory_plan_says():
    config = presets.preset("glm-5").layers[0].attention

    def scratch(context):
        shaped, pages = jax.ShapeDtypeStruct, context // 128
        batch = RaggedBatch(*(shaped(shape, "int32") for shape in [(2,), (1,), (1, pages)]))
        q, keys = shaped((CHUNK, 32, 128), "bfloat16"), shaped((pages, 1, 128, 128), "bfloat16")
        select = jax.jit(functools.partial(select_tokens, top_k=2048))
        prefer = shaped((1, context), "int8")
        lowered = select.lower(q, shaped((CHUNK, 32), "float32"), keys, batch, prefer=prefer)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    planned = 4 * CHUNK * (config.scratch_floats(2**17) - config.scratch_floats(2**16))
    assert planned / 4 < scratch(2**17) - scratch(2**16) <= planned


def test_bad_arguments(rng):
    (q, weights, keys, batch), scores = index_inputs(rng, "decode", 4)
    with refused("float32 weights"):
        token_scores(q, weights[:, :2], keys, batch)
    with refused("the keys are bfloat16, but the queries are float32"):
        token_scores(q.astype("float32"), weights, keys, batch)
    with refused("top_k must be"):
        top_tokens(scores, batch, 0)
    with refused("prefer must have shape"):
        top_tokens(scores, batch, 2, prefer=np.zeros((3, 1)))
    (*inputs, tokens), _ = attention_inputs(rng, "decode", 2)
    with refused("tokens must be int32"):
        sparse_latent_attention(*inputs, tokens[:, None], scale=0.1)
