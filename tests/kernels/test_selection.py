import jax.numpy as jnp
import numpy as np
import pytest

from moejax_kernels import Selection, block_scores, paging, select_blocks, testing, top_blocks
from moejax_kernels.errors import ArgumentError, BackendError
from moejax_kernels.ops.block_select import reference

GPU_BACKENDS = ("triton", "mosaic")


def check(rng, backend, counts, lengths, selection, page_size=128, width=128, every=1, heads=4):
    batch, size = testing.ragged_batch(rng, counts, lengths, page_size), selection.block_size
    keys = [testing.normal(rng, (n, 1, width), "bfloat16") for n in lengths]
    q = testing.normal(rng, (sum(counts) + 2, heads, width), "bfloat16")
    q[-2:] = np.nan
    args = jnp.asarray(q), testing.paged(keys, batch, page_size), batch
    scores = np.asarray(block_scores(*args, block_size=size, backend=backend))
    chosen = np.asarray(select_blocks(*args, selection, backend=backend))
    for row, sequence, position in testing.rows(counts, lengths)[::-every]:
        want = reference.block_scores(q[row], keys[sequence][:, 0], position, size)
        np.testing.assert_allclose(scores[row, :, : want.shape[1]], want, atol=1e-3)
        assert (scores[row, :, want.shape[1] :] == -np.inf).all()
        for mine, head in zip(chosen[row], want, strict=True):
            blocks = reference.top_blocks(head, selection)
            assert (mine[len(blocks) :] == -1).all()
            if mine[: len(blocks)].tolist() != blocks:  # Only near-ties may differ.
                assert len(set(mine[: len(blocks)])) == len(blocks)
                assert np.ptp(head[list(set(mine[: len(blocks)]) ^ set(blocks))]) < 1e-3
    assert (chosen[-2:] == -1).all()


@pytest.mark.parametrize(
    ("counts", "lengths"),
    [
        pytest.param([70], [690], id="a chunk over a prefix"),
        pytest.param([1, 0, 1, 4], [1, 0, 1024, 770], id="decode and drafts"),
    ],
)
def test_matches_the_reference(rng, backend, counts, lengths):
    check(rng, backend, counts, lengths, Selection(top_k=3))


@pytest.mark.parametrize("heads", [1, 2])
def test_a_shard_of_the_heads(rng, backend, heads):
    check(rng, backend, [140, 3], [400, 130], Selection(top_k=2), every=7, heads=heads)


def test_preferred_and_banned_blocks(rng, backend):
    """The first sequence forces its block 1; the second bans all, which leaves it its own."""
    counts, lengths, rule = [40, 1], [700, 650], Selection(top_k=3)
    batch = testing.ragged_batch(rng, counts, lengths, 128)
    keys = [testing.normal(rng, (n, 1, 128), "bfloat16") for n in lengths]
    q = testing.normal(rng, (41, 4, 128), "bfloat16")
    prefer = np.zeros(batch.page_table.shape, np.int8)
    prefer[0, :3], prefer[1] = (-1, 1, -1), -1
    args = jnp.asarray(q), testing.paged(keys, batch, 128), batch, rule
    chosen = np.asarray(select_blocks(*args, prefer=jnp.asarray(prefer), backend=backend))
    for row, sequence, position in testing.rows(counts, lengths):
        scores = reference.block_scores(q[row], keys[sequence][:, 0], position, 128)
        for mine, head in zip(chosen[row], scores, strict=True):
            assert set(mine) == ({5, -1} if sequence else {5, 1, 3 + head[3:5].argmax()})


def test_no_score_displaces_a_forced_block(rng, backend):
    """Infinity is what `prefer` gives a block."""
    batch = testing.ragged_batch(rng, [1], [700], 128)
    scores = jnp.full((1, 2, batch.page_table.shape[1]), jnp.inf).at[0, 1].set(jnp.nan)
    chosen = top_blocks(scores, batch, Selection(top_k=3, first_blocks=1), backend=backend)
    assert chosen.tolist() == [[[0, 1, 5], [0, 1, 5]]]


def test_any_block_size_and_forced_blocks_in_chunks(rng, monkeypatch):
    monkeypatch.setattr(paging, "CHUNK", 16)
    selection = Selection(block_size=6, top_k=5, first_blocks=1, local_blocks=2)
    check(rng, "auto", [40, 3, 20], [40, 90, 77], selection, page_size=16, width=24)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "counts", "lengths"),
    [
        ("mosaic", [9000, 301], [9000, 20_077]),
        ("triton", [9000, 301], [9000, 20_077]),
        ("triton", [1, 4, 1], [131_072, 5000, 77]),
    ],
)
def test_real_sizes(rng, name, counts, lengths):
    check(rng, name, counts, lengths, Selection(), every=1 + sum(counts) // 100)


@pytest.mark.parametrize(
    ("scores", "selection", "want"),
    [
        ([[9, 1, 0], [1, 5, 0]], {"top_k": 2}, [[0, 2], [1, 2]]),  # Each KV group has its own.
        ([[1, 2, 2, 2, 3, 0], [-1] * 6], {"top_k": 4}, [[1, 2, 4, 5], [0, 1, 2, 5]]),
        (
            [[-9, -1, -2, 5, -9, -9]],
            {"top_k": 5, "first_blocks": 1, "local_blocks": 2},
            [[0, 1, 3, 4, 5]],
        ),
        ([[1, 3, 2]], {"top_k": 1, "local_blocks": 0}, [[1]]),
        ([[1, 3, 2]], {"top_k": 1}, [[2]]),
        ([[1, 3]], {"top_k": 4}, [[0, 1, -1, -1]]),
    ],
)
def test_worked_examples(rng, backend, scores, selection, want):
    batch = testing.ragged_batch(rng, [1], [128 * len(scores[0]) - 5], 128)
    scores = jnp.pad(
        jnp.array([scores], jnp.float32), ((0, 0), (0, 0), (0, 1)), constant_values=jnp.nan
    )
    assert top_blocks(scores, batch, Selection(**selection), backend=backend)[0].tolist() == want


def test_a_page_size_that_is_not_the_block_size(rng, backend):
    if backend == "xla":
        check(rng, backend, [3], [700], Selection(top_k=3), page_size=64)
    else:
        with pytest.raises(BackendError, match=r"blocks \(128\) and pages \(64\)"):
            check(rng, backend, [3], [700], Selection(top_k=3), page_size=64)


def test_the_forced_blocks_must_fit():
    with pytest.raises(ArgumentError, match="top_k must be an integer of at least 3"):
        Selection(top_k=2, first_blocks=2)
