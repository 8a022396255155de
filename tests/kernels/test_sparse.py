import jax.numpy as jnp
import numpy as np
import pytest

from moejax_kernels import Selection, paging, select_blocks, sparse_attention, testing
from moejax_kernels.errors import ArgumentError
from moejax_kernels.ops.sparse_attention import reference
from tests.support import arrays

GPU_BACKENDS = ("triton", "mosaic")


def check(
    rng, backend, counts, lengths, top_k, kv_heads=2, block=128, page=128, fp8=False, every=1,
    group=16,
):  # fmt: skip
    """Every (query, KV head) has other blocks, in any order; all take block 0 and their own."""
    batch, rows = testing.ragged_batch(rng, counts, lengths, page), testing.rows(counts, lengths)
    cache, keys, values = testing.random_cache(rng, batch, (kv_heads, page, 128), fp8=fp8)
    q = testing.normal(rng, (len(rows) + 2, group * kv_heads, 128), "bfloat16")
    q[-2:] = np.nan
    blocks = np.zeros((len(q), kv_heads, top_k), np.int32)
    for row, _, position in rows:
        own = position // block
        for head in range(kv_heads):
            others = [*rng.permutation(np.arange(1, own)), own + 1, *[-1] * top_k]
            blocks[row, head] = rng.permutation([*{0, own}, *others][:top_k])
    args = jnp.asarray(q), cache, batch, jnp.asarray(blocks)
    got = np.asarray(sparse_attention(*args, block_size=block, scale=0.1, backend=backend))
    for row, sequence, position in rows[::-every]:
        k, v = (a[sequence][: position + 1] for a in (keys, values))
        assert (
            testing.error(got[row], reference.attend(q[row], k, v, blocks[row], block, 0.1)) < 5e-3
        )
    assert np.isfinite(got.astype(np.float32)).all()
    assert not got[-2:].any()


@pytest.mark.parametrize(
    ("counts", "lengths", "kv_heads"),
    [
        pytest.param([126], [830], 1, id="a chunk over a prefix"),
        pytest.param([1, 0, 1, 3], [1, 0, 1024, 770], 2, id="decode and drafts"),
    ],
)
def test_matches_the_reference(rng, backend, counts, lengths, kv_heads):
    check(rng, backend, counts, lengths, 3, kv_heads)


@pytest.mark.parametrize(("counts", "lengths"), [([126], [600]), ([1, 2], [700, 130])])
def test_an_fp8_cache(rng, backend, counts, lengths):
    check(rng, backend, counts, lengths, 2, 1, fp8=True)


@pytest.mark.parametrize("group", [8, 2])
def test_a_shard_with_part_of_a_group(rng, backend, group):
    check(rng, backend, [19, 2], [520, 130], 2, 1, group=group)


def test_any_block_size(rng):
    check(rng, "auto", [9, 1], [40, 90], 4, block=6, page=16)


def test_a_long_call_goes_in_chunks(rng, backend, monkeypatch):
    monkeypatch.setattr(paging, "CHUNK", 4)
    check(rng, backend, [5, 2], [258, 600], 2, 1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "counts", "lengths", "fp8"),
    [
        ("mosaic", [8500, 301], [8500, 20_077], False),
        ("triton", [8500, 301], [8500, 20_077], False),
        ("triton", [1000], [9000], True),
        ("mosaic", [1000], [9000], True),
        ("triton", [1, 4, 1], [40_000, 5000, 77], False),
        ("triton", [1] * 32, list(range(2100, 3060, 30)), True),
    ],
)
def test_real_sizes(rng, name, counts, lengths, fp8):
    check(rng, name, counts, lengths, 16, 4, fp8=fp8, every=1 + sum(counts) // 100)


def test_the_last_of_4096_queries_sees_2048_keys(rng, backend):
    """With a zero query every key weighs the same, and only the query's own value is not zero."""
    batch = testing.ragged_batch(rng, [1], [4096], 128)
    keys = testing.normal(rng, (4096, 1, 128), "bfloat16")
    values = np.zeros((4096, 1, 128), jnp.bfloat16)
    values[-1] = 1
    cache = arrays.paged_cache([keys], [values], batch, 128)
    blocks = select_blocks(
        jnp.ones((1, 4, 128), jnp.bfloat16), cache.keys, batch, Selection(), backend=backend
    )
    q = jnp.zeros((1, 16, 128), jnp.bfloat16)
    assert (sparse_attention(q, cache, batch, blocks[:, :1], backend=backend) == 1 / 2048).all()


def test_one_token_among_unused_slots(rng, backend):
    batch, half = testing.ragged_batch(rng, [1], [1], 128), np.full((1, 1, 128), 0.5, jnp.bfloat16)
    args = (
        jnp.ones((1, 16, 128), jnp.bfloat16),
        arrays.paged_cache([half], [half], batch, 128),
        batch,
    )
    assert (sparse_attention(*args, jnp.array([[[0, -1]]]), backend=backend) == 0.5).all()
    with pytest.raises(ArgumentError, match=r"blocks must be int32 \[1, 1, k\]"):
        sparse_attention(*args, jnp.array([[0, -1]]))
