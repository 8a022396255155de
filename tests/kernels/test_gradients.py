"""Every backend's derivatives, against those of dense float32 formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moejax_kernels as kernels
from moejax_kernels import KVCache, Swiglu, testing
from moejax_kernels.gemm.xla import as_dense
from moejax_kernels.ops.mla_heads import latent_heads

GPU_BACKENDS = ("triton", "mosaic")
BOUND = 1e-2  # In bfloat16, whose rounding costs 1.7e-3 each time.


def wide(tree):
    return jax.tree.map(lambda array: jnp.asarray(array, jnp.float32), tree)


def gradients(function, arrays, cotangent):
    def run(arrays):
        out, pull_back = jax.vjp(function, *arrays)
        return pull_back(cotangent.astype(out.dtype))

    return jax.jit(run)(arrays)


def assert_close(got, want, bound=BOUND):
    for number, pair in enumerate(zip(*map(jax.tree.leaves, (got, want)), strict=True)):
        assert testing.error(*pair) < bound, number


def dense_experts(x, ids, weights, matrices, biases=(0, 0, 0), swiglu=Swiglu()):
    """Every token through every expert."""
    (gate, up, down), biases = matrices, [b[:, None] if np.ndim(b) else b for b in biases]
    with jax.default_matmul_precision("highest"):
        g = jnp.minimum(x @ gate.mT + biases[0], swiglu.limit)
        u = jnp.clip(x @ up.mT + biases[1], -swiglu.limit, swiglu.limit)
        out = (g * jax.nn.sigmoid(swiglu.alpha * g) * (u + swiglu.offset)) @ down.mT + biases[2]
        return jnp.einsum("tke,tk,eth->th", jax.nn.one_hot(ids, len(gate)), weights, out)


def expert_inputs(rng, tokens, format, count=5):
    """One expert is never chosen, and one choice is empty."""
    ids = np.argsort(rng.random((tokens, count - 1)))[:, :2].astype(np.int32)
    ids[0, 1] = -1
    shapes = [(count, 128, 256)] * 2 + [(count, 256, 128)]
    x, weights = testing.tokens(rng, tokens, 256, format), rng.random((tokens, 2), np.float32)
    return x, ids, weights, [testing.weight(rng, shape, format) for shape in shapes]


@pytest.mark.parametrize("tokens", [2, 100])
def test_experts_by_inputs_weights_and_biases(rng, backend, tokens):
    x, ids, weights, matrices = expert_inputs(rng, tokens, "bfloat16")
    biases = [testing.normal(rng, matrix.shape[:2], "bfloat16") for matrix in matrices]
    swiglu, arrays = Swiglu(alpha=1.7, offset=1), (x, weights, matrices, biases)

    def ours(x, weights, matrices, biases):
        options = {"biases": biases, "swiglu": swiglu, "backend": backend}
        return kernels.experts(x, ids, weights, *matrices, **options)

    def dense(x, weights, matrices, biases):
        return dense_experts(x, ids, weights, matrices, biases, swiglu)

    cotangent = testing.normal(rng, x.shape, "bfloat16")
    assert_close(gradients(ours, arrays, cotangent), gradients(dense, wide(arrays), cotangent))


@pytest.mark.parametrize("format", ["fp8-block", "mxfp8", "mxfp4", "nvfp4"])
def test_frozen_weights_of_any_format(rng, backend, format):
    """With FP8 activations, the experts' slopes are taken at inputs that are 3% off."""
    if backend == "mosaic" and format != "fp8-block":
        pytest.skip("the derivative's kernels are the same as under triton")
    x, ids, weights, matrices = expert_inputs(rng, 9, format)
    dense, cotangent = list(map(as_dense, matrices)), testing.normal(rng, x.shape, "bfloat16")
    got = gradients(
        lambda x: kernels.experts(x, ids, weights, *matrices, backend=backend), [x], cotangent
    )
    want = gradients(lambda x: dense_experts(x, ids, weights, dense), wide([x]), cotangent)
    assert_close(got, want, 0.06 if "fp8" in format else BOUND)
    first, cotangent = jax.tree.map(lambda a: a[0], matrices[0]), cotangent[:, :128]
    got = gradients(lambda x: kernels.linear(x, first, backend=backend), [x], cotangent)
    assert_close(got, cotangent.astype(np.float64) @ np.asarray(dense[0][0]), 5e-3)


@pytest.mark.parametrize(("format", "bound"), [("mxfp4", BOUND), ("fp8-block", 0.06)])
def test_adapters_equal_updated_matrices(rng, backend, format, bound):
    """The dense formula does not round its activations to FP8."""
    x, ids, weights, matrices = expert_inputs(rng, 20, format)
    sizes = [(256, 128), None, (128, 256)]
    adapters = [
        size and (rng.normal(0, 0.1, (5, size[0], 4)), rng.normal(0, 0.3, (5, 4, size[1])))
        for size in sizes
    ]

    def ours(adapters):
        return kernels.experts(x, ids, weights, *matrices, adapters=adapters, backend=backend)

    def dense(adapters):
        pairs = zip(map(as_dense, matrices), adapters, strict=True)
        updated = [w + (ab[0] @ ab[1]).mT if ab else w for w, ab in pairs]
        return dense_experts(wide(x), ids, weights, updated)

    adapters, cotangent = wide(adapters), testing.normal(rng, x.shape, "bfloat16")
    assert_close(ours(adapters), dense(adapters), bound)
    got, want = (gradients(function, [adapters], cotangent) for function in (ours, dense))
    assert_close(got, want, bound)


def test_adapters_that_change_nothing_round_as_the_fused_experts_do(rng, backend):
    """Some tiles are spare, and the gradient shows whether anything was read from them."""
    x, ids, weights, matrices = expert_inputs(rng, 100, "fp8-block")
    cotangent = testing.normal(rng, x.shape, "bfloat16")
    zero = np.ones((5, 128, 4), np.float32), np.zeros((5, 4, 256), np.float32)

    def run(x, down, backend=backend):
        adapters = [None, None, down]
        return kernels.experts(x, ids, weights, *matrices, adapters=adapters, backend=backend)

    assert_close(run(x, zero), kernels.experts(x, ids, weights, *matrices, backend="xla"), 2e-2)
    want = gradients(lambda *arrays: run(*arrays, "xla"), [x, zero], cotangent)
    got = gradients(run, [x, zero], cotangent)
    assert_close((got[0], got[1][1]), (want[0], want[1][1]))
    assert not np.asarray(got[1][0]).any()


def dense_attention(q, keys, values, sinks, batch, counts, window=None, blocks=None):
    """Each sequence on its own, from the pages that it holds. The padding gets zeros."""
    outs, size, group = [], keys.shape[2], q.shape[1] // keys.shape[1]
    starts, lengths, tables = jax.device_get(batch.arrays)
    for table, first, count, length in zip(tables, starts[:-1], counts, lengths, strict=True):
        key, position = np.arange(length), np.arange(length - count, length)[:, None, None]
        k, v = (a[table[key // size], :, key % size].repeat(group, 1) for a in (keys, values))
        visible = (key <= position) & (key > position - (window or length))
        if blocks is not None:
            chosen = blocks[first : first + count].repeat(group, 1)
            visible = visible & (chosen[..., None] == key // size).any(2)
        logits = 0.1 * jnp.einsum("qhd,khd->qhk", q[first : first + count], k, precision="highest")
        p = jnp.where(visible, jnp.exp(logits), 0)
        total = p.sum(2, keepdims=True) + (0 if sinks is None else jnp.exp(sinks)[:, None])
        outs.append(jnp.einsum("qhk,khd->qhd", p / total, v, precision="highest"))
    return jnp.concatenate([*outs, jnp.zeros_like(q[sum(counts) :])])


def attention_inputs(rng, counts, lengths, heads, shape):
    """The padding's queries and the cache's unused slots hold NaN."""
    batch = testing.ragged_batch(rng, counts, lengths, shape[1])
    cache = testing.random_cache(rng, batch, shape)[0]
    q = testing.normal(rng, (sum(counts) + 2, heads, shape[2]), "bfloat16")
    q[-2:] = np.nan
    return q, cache.keys, cache.values, batch


@pytest.mark.parametrize(
    ("heads", "shape", "window"),
    [(4, (2, 128, 64), None), (6, (2, 32, 32), 40)],
    ids=["dense", "a group of three, a window and sinks"],
)
def test_attention(rng, backend, heads, shape, window):
    if backend == "mosaic" and window:
        pytest.skip("Mosaic takes heads of 64 or more")
    counts = [140, 0, 9]
    *arrays, batch = attention_inputs(rng, counts, [140, 3, 100], heads, shape)
    arrays.append(window and rng.standard_normal(heads, np.float32))

    def ours(q, keys, values, sinks):
        options = {"scale": 0.1, "window": window, "sinks": sinks, "backend": backend}
        return kernels.paged_attention(q, KVCache(keys, values), batch, **options)

    cotangent = testing.normal(rng, arrays[0].shape, "bfloat16")
    want = gradients(lambda *a: dense_attention(*a, batch, counts, window), wide(arrays), cotangent)
    assert_close(gradients(ours, arrays, cotangent), want)


def test_latent_attention_with_its_up_projection(rng, backend):
    """Mosaic expands the latents, and its derivative is that of the absorbed form."""
    batch = testing.ragged_batch(rng, [130], [130], 128)
    shapes = (130, 1, 64), (130, 1, 64), (1, 128, 128), (130, 1, 64), (130, 1, 128)
    arrays = [jnp.asarray(testing.normal(rng, shape, "bfloat16")) for shape in shapes]
    arrays[2] /= 16

    def ours(q_nope, q_rope, up, keys, latents):
        pages = (jnp.zeros((3, 1, 128, a.shape[2]), a.dtype) for a in (keys, latents))
        cache = KVCache(*pages).write(keys, latents, batch)
        return latent_heads(q_nope, q_rope, up, cache, batch, scale=0.1, backend=backend)

    def dense(q_nope, q_rope, up, keys, latents):
        with jax.default_matmul_precision("highest"):
            k_nope, values = jnp.split(latents[:, 0] @ up[0].T, 2, 1)
            logits = 0.1 * (q_nope[:, 0] @ k_nope.T + q_rope[:, 0] @ keys[:, 0].T)
            return (jax.nn.softmax(logits, where=jnp.tri(130, dtype=bool)) @ values)[:, None]

    cotangent = testing.normal(rng, shapes[0], "bfloat16")
    assert_close(gradients(ours, arrays, cotangent), gradients(dense, wide(arrays), cotangent))


def test_sparse_attention(rng, backend):
    counts, lengths = [5, 3], [386, 3]
    *arrays, batch = attention_inputs(rng, counts, lengths, 16, (1, 128, 128))
    arrays[0][-2:] = 0
    blocks = np.full((10, 1, 3), -1, np.int32)
    for row, _, position in testing.rows(counts, lengths):
        blocks[row, 0, :2] = position // 128, row % 2 if position > 128 else -1

    def ours(q, keys, values):
        cache = KVCache(keys, values)
        return kernels.sparse_attention(q, cache, batch, blocks, scale=0.1, backend=backend)

    def dense(*arrays):
        return dense_attention(*arrays, None, batch, counts, blocks=blocks)

    cotangent = testing.normal(rng, arrays[0].shape, "bfloat16")
    assert_close(gradients(ours, arrays, cotangent), gradients(dense, wide(arrays), cotangent))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.grad(lambda x: jax.vmap(f)(x).sum()),
        lambda f: jax.vmap(jax.grad(f)),
        lambda f: jax.vmap(lambda x: jax.jvp(f, [x], [x])[1]),
        lambda f: lambda x: jax.jvp(jax.grad(f), [x[0]], [x[1]])[1],
        lambda f: lambda x: jax.grad(lambda y: (jax.grad(f)(y) * x[1]).sum())(x[0]),
    ],
    ids=["grad of vmap", "vmap of grad", "vmap of jvp", "jvp of grad", "grad of grad"],
)
def test_transformations_compose(rng, backend, transform):
    if backend == "mosaic":
        pytest.skip("the derivative's kernels are the same as under triton")
    x, ids, weights, matrices = expert_inputs(rng, 6, "bfloat16", count=3)
    x, outer = x.reshape(2, 3, -1), testing.normal(rng, (3, 256), "float32")
    routes = ids[:3], weights[:3]

    def ours(x):
        return (kernels.experts(x, *routes, *matrices, backend=backend) * outer).sum()

    def dense(x):
        return (dense_experts(x, *routes, wide(matrices)) * outer).sum()

    assert_close(jax.jit(transform(ours))(x), jax.jit(transform(dense))(wide(x)), 2 * BOUND)
