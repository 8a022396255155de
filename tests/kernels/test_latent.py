import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moejax_kernels import KVCache, dispatch, latent_attention, testing
from moejax_kernels.errors import ArgumentError
from moejax_kernels.ops.mla import reference
from moejax_kernels.ops.mla_heads import latent_heads
from moejax_kernels.ops.mla_heads import reference as heads_reference
from moejax_kernels.ops.mla_heads.absorbed import attend_absorbed

GPU_BACKENDS = ("triton", "mosaic")


def check(
    rng, backend, counts, lengths, heads, widths=(64, 16), dtype="bfloat16", fp8=False, sizes=None
):
    """`widths` are the latent's and the key's. `sizes` are those of an up-projection's parts."""
    batch, scales = testing.ragged_batch(rng, counts, lengths, 128), (3.0, 0.7) if fp8 else (1, 1)
    stored, queries = (
        [[testing.normal(rng, (n, h, width), kind) for n in rows] for width in widths]
        for rows, h, kind in (
            (lengths, 1, "float8_e4m3fn" if fp8 else dtype),
            (counts, heads, dtype),
        )
    )
    latents, keys = (testing.paged(part, batch, 128) for part in stored)
    cache = KVCache(keys, latents, jnp.array(scales[::-1]) if fp8 else None)
    padded = [
        jnp.pad(np.concatenate(q), ((0, 3), (0, 0), (0, 0)), constant_values=np.nan)
        for q in queries
    ]
    scale = 1.5 * widths[0] ** -0.5 / scales[0]
    if sizes is None:
        got = latent_attention(*padded, cache, batch, scale=scale, backend=backend)
    else:
        up = testing.normal(rng, (heads, sum(sizes), widths[0]), "float32") * widths[0] ** -0.5
        up, nope = jnp.asarray(up, dtype), padded[0][..., : sizes[0]]
        got = latent_heads(nope, padded[1], up, cache, batch, scale=scale, backend=backend)
    *rows, rest = np.split(np.asarray(got), np.cumsum(counts))
    for i in np.flatnonzero(counts):
        c, k = (
            part[i][:, 0].astype(np.float32) * s for part, s in zip(stored, scales, strict=True)
        )
        q, q_rope = queries[0][i], queries[1][i]
        if sizes is None:
            want = reference.attend(q, q_rope, k, c, scale)
        else:
            want = heads_reference.attend(q[..., : sizes[0]], q_rope, up, k, c, scale)
        assert testing.error(rows[i], want) < (1e-5 if dtype == "float32" else 5e-3)
    assert not rest.any()


@pytest.mark.parametrize(
    ("counts", "lengths", "heads", "fp8"),
    [
        pytest.param([70, 0, 1], [200, 0, 129], 3, False, id="chunks and decode"),
        pytest.param([1, 1, 0], [1, 300, 9], 16, False, id="decode"),
        pytest.param([2], [385], 80, False, id="several tiles of heads"),
        pytest.param([3, 1], [140, 5], 20, False, id="a part of a tile of heads"),
        pytest.param([9, 1], [140, 5], 4, True, id="FP8"),
    ],
)
def test_matches_the_reference(rng, backend, counts, lengths, heads, fp8):
    if backend == "mosaic":
        pytest.skip("it takes part only with 64 heads")
    check(rng, backend, counts, lengths, heads, fp8=fp8)


@pytest.mark.parametrize(("counts", "lengths"), [([1, 0, 1], [200, 9, 64]), ([1], [300])])
def test_64_heads(rng, backend, counts, lengths):
    check(rng, backend, counts, lengths, 64, (128, 64))


@pytest.mark.parametrize(
    ("counts", "lengths", "fp8"),
    [
        pytest.param([130, 0, 3], [130, 50, 20], False, id="one round"),
        pytest.param([2, 250], [130, 800], True, id="several rounds"),
        pytest.param([120, 5], [120, 800], False, id="few queries of long sequences"),
    ],
)
def test_the_up_projection(rng, backend, counts, lengths, fp8, monkeypatch):
    if backend == "mosaic":
        monkeypatch.setattr("moejax_kernels.ops.mla_heads.mosaic.MIN_ROUND", 128)
    check(rng, backend, counts, lengths, 2, (128, 64), fp8=fp8, sizes=(64, 128))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("counts", "lengths", "sizes", "fp8"),
    [
        ([601, 0, 37], [900, 50, 37], (128, 128), False),
        ([5, 520], [1500, 7000], (128, 128), True),
        ([3] * 40 + [400], [1200] * 40 + [400], (128, 128), False),
        ([530, 9], [2500, 300], (192, 256), False),
    ],
)
def test_the_up_projection_at_real_sizes(rng, counts, lengths, sizes, fp8):
    check(rng, "mosaic", counts, lengths, 4, (512, 64), fp8=fp8, sizes=sizes)


@pytest.mark.parametrize("tokens", [1, 5, 64])
def test_fp8_weights_are_absorbed_where_they_lie(rng, backend, tokens):
    """Attention is replaced by a function of its queries, which leaves the two GEMMs."""
    up = testing.weight(rng, (3, 256, 256), "fp8-block")
    q = testing.normal(rng, (tokens, 3, 128), "bfloat16")

    def reverse_heads(latents, *_, scale):
        return latents[:, ::-1]

    def run(q, up):
        return attend_absorbed(reverse_heads, q, None, up, None, None, 1, backend)

    with dispatch.recording() as choices:
        got = jax.jit(run)(q, up)
    assert [choice.backend for choice in choices] == ["xla" if backend == "xla" else "triton"]
    scales = np.asarray(up.scales).repeat(128, 1).repeat(128, 2)
    keys_up, values_up = np.split(np.asarray(up.values).astype(np.float64) * scales, 2, 1)
    latents = np.einsum("thd,hdc->thc", q.astype(np.float64), keys_up)[:, ::-1]
    assert testing.error(got, np.einsum("thc,hdc->thd", latents, values_up)) < 5e-3


def test_float32_and_odd_sizes(rng):
    check(rng, "auto", [20, 1], [45, 7], 3, (24, 6), "float32")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("counts", "lengths", "heads", "fp8"),
    [
        ([1], [8200], 128, False),
        ([1] * 64, range(500, 1460, 15), 16, False),
        ([1] * 8, range(500, 1300, 100), 16, True),
        ([150, 1], [700, 90], 128, False),
        ([40], [700], 64, True),
        ([1] * 70, range(1, 700, 10), 128, False),
        ([1] * 8, range(500, 1300, 100), 20, False),
    ],
)
@pytest.mark.parametrize("name", GPU_BACKENDS)
def test_real_sizes(rng, name, counts, lengths, heads, fp8):
    check(rng, name, counts, list(lengths), heads, (512, 64), fp8=fp8)


def test_bad_arguments_are_named(rng):
    batch, cache = testing.ragged_batch(rng, [1], [1], 16), KVCache.zeros((2, 1, 16, 32), "float32")
    with pytest.raises(ArgumentError, match=r"keys \[pages, 1, page size, R\]"):
        latent_attention(jnp.ones((1, 3, 32)), jnp.ones((1, 3, 8)), cache, batch, scale=1)
