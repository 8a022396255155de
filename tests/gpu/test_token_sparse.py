"""Token-level sparse attention's kernels at real sizes, against NumPy in float32."""

import functools

import jax
import numpy as np
import pytest

from moejax.bench import dsa
from moejax_kernels import select_tokens, sparse_latent_attention, testing, token_scores
from moejax_kernels.ops.sparse_mla import reference as attention_reference
from moejax_kernels.ops.token_select import reference
from moejax_kernels.paging import locate

pytestmark = pytest.mark.gpu
each_shape = pytest.mark.parametrize("shape", dsa.SHAPES)
# In prefill, the batches are a prompt's last chunk and its first, which has padding.
each_phase = pytest.mark.parametrize(
    ("batch", "length"), [(None, 39_000), (32, 32_768), (1, 99_999)]
)


def sampled_rows(batch, rows):
    """Yields 48 rows or fewer, each with a function that reads the tokens it sees from pages."""
    sequences, positions = map(np.asarray, locate(batch, rows))
    real, table = np.flatnonzero(positions >= 0), np.asarray(batch.page_table)
    for row in np.unique(real[np.linspace(0, len(real) - 1, 48).astype(int)]):
        pages, seen = table[sequences[row]], positions[row] + 1
        yield row, lambda a, pages=pages, seen=seen: a[pages].reshape(-1, a.shape[3])[:seen]


@each_shape
@each_phase
def test_scores_and_chosen_tokens(shape, batch, length):
    config = dsa.SHAPES[shape]
    inputs, batches = dsa.make_inputs(config, batch, length, fp8=False)
    (q, weights, keys), top_k = jax.device_get(inputs.scoring), config.selection.top_k
    score = jax.jit(functools.partial(token_scores, backend="triton"))
    select = jax.jit(functools.partial(select_tokens, top_k=top_k, backend="triton"))
    for one in (batches[0], batches[-1]):
        scores, chosen = score(*inputs.scoring, one), np.asarray(select(*inputs.scoring, one))
        for row, read in sampled_rows(one, len(q)):
            want = reference.token_scores(q[row], weights[row], read(keys))
            assert testing.error(np.asarray(scores[row])[: len(want)], want) < 1e-5
            best = reference.top_tokens(want, top_k)
            assert len(set(chosen[row])) == len(set(best))
            last = want[best[best >= 0]].min()
            differing = np.setxor1d(chosen[row], best)
            assert (np.abs(want[differing] - last) <= 1e-4 * want.std()).all()  # Near-ties.


@each_shape
@each_phase
@pytest.mark.parametrize(
    ("kernel", "fp8"), [("triton", False), ("triton", True), ("mosaic", False)]
)
def test_attention(shape, batch, length, kernel, fp8):
    config = dsa.SHAPES[shape]
    x, batches = dsa.make_inputs(config, batch, length, fp8)
    q_latent, q_rope, cache = jax.device_get((x.q_latent, x.q_rope, x.cache))
    select = jax.jit(functools.partial(select_tokens, top_k=config.selection.top_k))
    attend = jax.jit(functools.partial(sparse_latent_attention, scale=0.05, backend=kernel))
    for one in (batches[0], batches[-1]):
        chosen = select(*x.scoring, one)
        got = attend(x.q_latent, x.q_rope, x.cache, one, chosen)
        for row, read in sampled_rows(one, len(q_latent)):
            seen = read(cache.keys), read(cache.values), np.asarray(chosen[row])
            want = attention_reference.attend(q_latent[row], q_rope[row], *seen, 0.05)
            assert testing.error(got[row], want) < 5e-3
