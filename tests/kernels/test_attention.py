import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from moejax_kernels import KVCache, paged_attention, testing
from moejax_kernels.errors import ArgumentError
from moejax_kernels.ops.attention import reference
from moejax_kernels.paging import read_pages
from tests.support import arrays

GPU_BACKENDS = ("triton", "mosaic")


def check(
    rng,
    backend,
    counts,
    lengths,
    heads,
    kv_heads,
    width,
    page_size,
    dtype="bfloat16",
    fp8=False,
    **options,
):
    if backend == "mosaic" and (max(counts) < 9 or width < 64 or page_size < 128):
        pytest.skip("Mosaic takes prefill on whole pages, with heads of 64 or more")
    batch, padding = testing.ragged_batch(rng, counts, lengths, page_size), 3
    if backend == "mosaic":
        batch = dataclasses.replace(batch, max_query_len=max(counts))
    cache, keys, values = testing.random_cache(rng, batch, (kv_heads, page_size, width), dtype, fp8)
    queries = [testing.normal(rng, (n, heads, width), dtype) for n in counts]
    q = np.concatenate([*queries, np.full((padding, heads, width), np.nan, queries[0].dtype)])
    got = np.asarray(
        paged_attention(jnp.asarray(q), cache, batch, scale=0.2, **options, backend=backend)
    )
    *rows, rest = np.split(got, np.cumsum(counts))
    for mine, *sequence in zip(rows, queries, keys, values, strict=True):
        if len(mine):
            bound = 1e-5 if dtype == "float32" else 5e-3
            assert testing.error(mine, reference.attend(*sequence, 0.2, **options)) < bound
    assert not rest.any()


@pytest.mark.parametrize(
    ("counts", "lengths", "heads", "kv_heads", "width", "page_size"),
    [
        pytest.param([150], [150], 8, 2, 64, 128, id="prefill"),
        pytest.param([70, 0, 1, 33], [200, 0, 129, 33], 6, 2, 32, 16, id="chunks and decode"),
        pytest.param([1, 1, 0, 1], [1, 256, 9, 301], 8, 1, 128, 128, id="decode"),
        pytest.param([1, 0, 1], [1, 9, 301], 16, 2, 256, 128, id="decode with heads of 256"),
        pytest.param([9, 1], [140, 5], 12, 1, 64, 128, id="a group of twelve"),
        pytest.param([4], [385], 2, 2, 64, 32, id="a few tokens, keys split"),
    ],
)
def test_matches_the_reference(rng, backend, counts, lengths, heads, kv_heads, width, page_size):
    check(rng, backend, counts, lengths, heads, kv_heads, width, page_size)


@pytest.mark.parametrize(("heads", "width"), [(1, 128), (8, 128), (2, 256)])
def test_prefill_tiles_stay_within_their_sequences(rng, backend, heads, width):
    """No sequence starts at a multiple of eight rows, and their contexts end in every way."""
    check(rng, backend, [3, 21, 0, 1, 10], [3, 270, 50, 128, 129], heads, 1, width, 128)


@pytest.mark.parametrize(("counts", "lengths"), [([150], [200]), ([1, 1], [300, 5])])
def test_an_fp8_cache(rng, backend, counts, lengths):
    check(rng, backend, counts, lengths, 8, 2, 128, 128, fp8=True)


@pytest.mark.parametrize(
    ("counts", "lengths", "window"),
    [
        ([150, 1], [200, 3], 40),
        ([1, 1, 0], [700, 128, 5], 128),
        ([2], [900], 600),
        ([1, 9], [400, 9], None),
    ],
)
def test_windows_and_sinks(rng, backend, counts, lengths, window):
    sinks = jnp.asarray(3 * testing.normal(rng, 8, "float32") + 3)
    check(rng, backend, counts, lengths, 8, 2, 64, 128, window=window, sinks=sinks)


@pytest.mark.parametrize("new", [1, 129])
def test_a_window_includes_its_own_token(rng, backend, new):
    batch = testing.ragged_batch(rng, [new], [129], 128)
    values = np.arange(129)[:, None, None].repeat(64, 2).astype(jnp.bfloat16)
    cache = arrays.paged_cache([values], [values], batch, 128)
    q = jnp.zeros((new, 1, 64), values.dtype)
    assert (paged_attention(q, cache, batch, window=128, backend=backend)[-1] == 64.5).all()


def test_an_fp8_cache_stores_scaled_values_and_saturates(rng):
    cache = dataclasses.replace(
        KVCache.zeros((2, 1, 1, 2), "float8_e4m3fn"), scales=jnp.array([2.0, 0.5])
    )
    new = jnp.array([[[600.0, 1.0]]])
    cache = cache.write(new, new, testing.ragged_batch(rng, [1], [1], 1))
    stored = [
        read_pages(a, 1).astype(jnp.float32).ravel().tolist() for a in (cache.keys, cache.values)
    ]
    assert stored == [[288, 0.5], [448, 2]]


def test_naming_mosaic_leaves_other_heads_on_auto(rng):
    batch = testing.ragged_batch(rng, [20], [20], 128)
    cache, _, _ = testing.random_cache(rng, batch, (1, 128, 32))
    q = jnp.asarray(testing.normal(rng, (20, 2, 32), "bfloat16"))
    named, auto = (paged_attention(q, cache, batch, backend=name) for name in ("mosaic", "auto"))
    np.testing.assert_array_equal(named, auto)


def test_float32_and_odd_sizes(rng):
    check(rng, "auto", [20, 1], [45, 7], 4, 2, 24, 5, "float32")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("counts", "lengths"), [([1], [9000]), ([1] * 64, range(500, 1460, 15)), ([1500], [2100])]
)
@pytest.mark.parametrize("heads", [(32, 4, 128), (16, 2, 256)])
def test_real_sizes(rng, counts, lengths, heads):
    check(rng, "triton", counts, list(lengths), *heads, 128)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "options"),
    [
        ((32, 4, 128), {}),
        ((32, 4, 128), {"fp8": True}),
        ((24, 2, 128), {"window": 300}),
        ((16, 16, 128), {}),
        ((64, 8, 64), {"window": 128, "sinks": np.linspace(-3, 6, 64, dtype=np.float32)}),
        ((16, 8, 64), {"fp8": True}),
        ((16, 2, 256), {}),
        ((4, 2, 256), {"fp8": True}),
    ],
)
def test_ragged_prefill_at_real_sizes(rng, heads, options):
    check(rng, "mosaic", [1101, 0, 1, 37, 300], [1500, 90, 700, 37, 1280], *heads, 128, **options)


def test_one_token_among_unused_slots(rng, backend):
    batch = testing.ragged_batch(rng, [1], [1], 16)
    half = np.full((1, 1, 32), 0.5, jnp.bfloat16)
    cache = arrays.paged_cache([half], [half], batch, 16)
    assert (paged_attention(jnp.asarray(half), cache, batch, backend=backend) == 0.5).all()


def test_writing_fills_the_right_slots_and_skips_padding(rng):
    batch = testing.ragged_batch(rng, [6, 0, 1], [9, 2, 5], 4)
    new = testing.normal(rng, (2, 10, 2, 8), "bfloat16")
    cache = KVCache.zeros((7, 2, 4, 8), jnp.bfloat16).write(*jnp.asarray(new), batch)
    for pages, rows in zip((cache.keys, cache.values), new, strict=True):
        before = np.zeros((4, 2, 8), rows.dtype)
        whole = [[before[:3], rows[:6]], [before[:2]], [before, rows[6:7]]]
        want = jnp.nan_to_num(testing.paged([np.concatenate(s) for s in whole], batch, 4))
        np.testing.assert_array_equal(read_pages(pages, jnp.arange(7)), want)


def test_bad_arguments_are_named(rng):
    batch, cache = testing.ragged_batch(rng, [1], [1], 16), KVCache.zeros((2, 2, 16, 32), "float32")
    with pytest.raises(ArgumentError, match="multiple of KV heads"):
        paged_attention(jnp.ones((1, 3, 32)), cache, batch)
    with pytest.raises(ArgumentError, match="the cache is float32"):
        paged_attention(jnp.ones((1, 2, 32), jnp.bfloat16), cache, batch)
