"""The gated delta rule and the causal convolution, on ragged batches with a state for each slot."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moejax_kernels import RaggedBatch, causal_conv, gated_delta_rule, testing
from moejax_kernels.ops.causal_conv import reference as conv_reference
from moejax_kernels.ops.delta_rule import reference
from moejax_kernels.ops.linear import ColumnSlice
from tests.support.errors import refused

GPU_BACKENDS = ("triton",)
# Rounding the output to bfloat16 costs 1.7e-3. The chunked kernel rounds two operands likewise.
BOUNDS = {"bfloat16": 5e-3, "float32": 2e-6}
# Each sequence's rows and length, the padding rows, and `max_query_len`. Some sequences resume,
# some start anew, and some are idle, with or without rows. One has more rows than tokens.
STEPS = {
    "decode": ([1, 1, 1, 1], [700, 0, 1, 2], 0, 1),
    "decode, wrongly so called": ([6, 0, 2, 3], [9, 5, 2, 2], 2, 1),
    "prefill": ([150, 0, 64, 2, 3, 70], [400, 9, 64, 7, 0, 3], 71, 360),
}


def ragged(counts, lengths, padding, max_query_len):
    """The batch, its rows, and each busy sequence's slot, rows, and whether it resumes."""
    starts, table = np.cumsum([0, *counts]), jnp.zeros((len(counts), 1), jnp.int32)
    busy = [
        (slot, slice(end - min(count, length), end), length > count)
        for slot, (count, length, end) in enumerate(zip(counts, lengths, starts[1:], strict=True))
        if count and length
    ]
    batch = RaggedBatch(jnp.int32(starts), jnp.int32(lengths), table, max_query_len)
    return batch, starts[-1] + padding, busy


def poisoned(arrays, state, busy):
    """With NaN in the padding rows, and in the slots that start anew."""
    is_token = np.zeros(len(arrays[0]), bool)
    for slot, rows, resumes in busy:
        is_token[rows] = True
        state[slot] = state[slot] if resumes else np.nan
    for array in arrays:
        array[~is_token] = np.nan
    return [*arrays, state]


def delta_inputs(rng, step, dtype, key_heads=2, heads=4, sizes=(64, 32)):
    """Keys are far from orthogonal, and heads forget over one token to thousands."""
    batch, rows, busy = ragged(*step)
    q, k = (1 + rng.standard_normal((2, rows, key_heads, sizes[0]), np.float32)).astype(dtype)
    v = testing.normal(rng, (rows, heads, sizes[1]), dtype)
    log_decay = -np.float32(rng.exponential(np.geomspace(1e-3, 30, heads), (rows, heads)))
    memory = rng.standard_normal((len(batch.lengths) + 1, heads, *sizes), np.float32)
    tokens = [q, k, v, log_decay, rng.random((rows, heads), np.float32)]
    return poisoned(tokens, memory, busy), batch, busy


def assert_matches_delta_rule(inputs, batch, busy, backend, bound):
    out, memory = map(np.array, gated_delta_rule(*inputs, batch, scale=0.3, backend=backend))
    assert out.dtype == inputs[2].dtype
    *tokens, before = inputs
    for slot, rows, resumes in busy:
        start = before[slot] if resumes else np.zeros_like(before[slot])
        want = reference.delta_rule(*(array[rows] for array in tokens), start, 0.3)
        assert testing.error(out[rows], want[0]) < bound
        assert testing.error(memory[slot], want[1]) < bound
        out[rows], memory[slot] = 0, before[slot]
    assert not out.any()
    np.testing.assert_array_equal(memory, before)


@pytest.mark.parametrize("step", STEPS)
def test_the_delta_rule(rng, backend, step):
    dtype = "float32" if backend == "xla" else "bfloat16"
    sizes = (32, 64) if step == "prefill" else (64, 32)
    inputs = delta_inputs(rng, STEPS[step], jnp.dtype(dtype), sizes=sizes)
    assert_matches_delta_rule(*inputs, backend, BOUNDS[dtype])


def test_one_key_that_is_overwritten_again_and_again(rng, backend):
    """The worst case for a chunk's triangular system, whose power series would reach 1e17."""
    inputs, *rest = delta_inputs(rng, ([128], [200], 0, 128), jnp.bfloat16, 1, 1)
    inputs[1][:], inputs[3][:], inputs[4][:] = inputs[1][0], 0, 0.99
    # Each output sums up to 64 rounded updates that nearly cancel.
    assert_matches_delta_rule(inputs, *rest, backend, 1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "step",
    [
        ([8192], [8192], 0, 8192),
        ([3000, 0, 1, 1000, *[0] * 124], [9000, 5, 70, 1000, *[0] * 124], 95, 4096),
        ([1], [1024], 0, 1),
        ([1] * 64, [0, 1, *range(900, 962)], 0, 1),
    ],
)
def test_qwens_sizes_on_a_gpu(rng, step):
    inputs = delta_inputs(rng, step, jnp.bfloat16, 16, 32, (128, 128))
    assert_matches_delta_rule(*inputs, "triton", BOUNDS["bfloat16"])
    assert_matches_convolution(rng, step, (2048, 2048, 4096), 4, "bfloat16", "triton")


def test_the_delta_rules_gradient(rng, backend):
    """Along one direction of every input, against the reference's finite difference."""
    inputs, batch, busy = delta_inputs(rng, ([70, 0, 9], [90, 4, 9], 3, 82), jnp.bfloat16, 1, 2)
    weights = [rng.standard_normal(inputs[n].shape, np.float32) for n in (2, 5)]
    moves = [rng.standard_normal(array.shape) for array in inputs]

    def objective(*inputs):
        out, memory = gated_delta_rule(*inputs, batch, backend=backend)
        return (out * weights[0]).sum() + (memory * weights[1]).sum()

    def moved(n, by):
        *tokens, memory = (np.float64(a) + by * (i == n) * moves[i] for i, a in enumerate(inputs))
        total = 0
        for slot, rows, resumes in busy:
            start = memory[slot] if resumes else np.zeros_like(memory[slot])
            out, memory[slot] = reference.delta_rule(*(a[rows] for a in tokens), start, 1 / 8)
            total += (out * weights[0][rows]).sum()
        return total + (memory * weights[1]).sum()

    for n, gradient in enumerate(jax.jit(jax.grad(objective, range(6)))(*inputs)):
        terms, want = np.float64(gradient) * moves[n], (moved(n, 1e-5) - moved(n, -1e-5)) / 2e-5
        assert abs(terms.sum() - want) < 1e-2 * np.linalg.norm(terms)  # Rounded to bfloat16.


def assert_matches_convolution(rng, step, sizes, width, dtype, backend):
    (batch, rows, busy), edges = ragged(*step), np.cumsum([8, *sizes]).tolist()
    x = testing.normal(rng, (rows, edges[-1] + 8), dtype)
    recent = testing.normal(rng, (len(batch.lengths) + 1, width - 1, edges[-1]), dtype)
    x, recent = poisoned([x], recent, busy)
    parts = [ColumnSlice(jnp.asarray(x), *span) for span in zip(edges, sizes, strict=False)]
    weights = [testing.normal(rng, (size, width), dtype) for size in sizes]
    recent = np.split(recent, edges, 2)[1:-1]
    results = causal_conv(parts, weights, recent, batch, backend=backend)
    for part, weight, before, out, after in zip(parts, weights, recent, *results, strict=True):
        out, after, inputs = np.array(out), np.array(after), np.asarray(part.take())
        for slot, own, resumes in busy:
            start = before[slot] if resumes else np.zeros_like(before[slot])
            want = conv_reference.convolve(inputs[own], weight, start)
            assert testing.error(out[own], want[0]) < (3e-3 if dtype == "bfloat16" else 1e-6)
            np.testing.assert_array_equal(np.float64(after[slot]), want[1])
            out[own], after[slot] = 0, before[slot]
        assert not out.any()
        np.testing.assert_array_equal(np.float32(after), np.float32(before))


@pytest.mark.parametrize(
    ("step", "sizes", "width", "dtype"),
    [
        ("decode", (40,), 2, "float32"),
        ("decode, wrongly so called", (24, 40), 4, "bfloat16"),
        ("prefill", (24, 40, 264), 4, "bfloat16"),
    ],
)
def test_the_convolution(rng, backend, step, sizes, width, dtype):
    assert_matches_convolution(rng, STEPS[step], sizes, width, dtype, backend)


def test_bad_arguments(rng):
    (*tokens, memory), batch, _ = delta_inputs(rng, STEPS["decode"], np.float32)
    with refused("the batch has 4 sequences, but the state has only 3 slots"):
        gated_delta_rule(*tokens, memory[:3], batch)
    with refused("float32 log_decay and beta"):
        gated_delta_rule(*tokens, memory.swapaxes(2, 3), batch)
    with refused("a batch has int32 starts"):
        gated_delta_rule(*tokens, memory, dataclasses.replace(batch, starts=batch.lengths))
    x, weight = jnp.zeros((4, 8)), jnp.zeros((8, 4))
    with refused("recent inputs"):
        causal_conv([x], [weight], [jnp.zeros((4, 4, 8))], batch)
    with refused("only 1 slots"):
        causal_conv([x], [weight], [jnp.zeros((1, 3, 8))], batch)
