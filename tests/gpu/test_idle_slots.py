"""A prefill chunk takes as long beside idle slots as it does alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from moejax.bench.inputs import noise
from moejax.bench.timing import time_us
from moejax.engine.runner.inputs import IDLE, Span, prefill_inputs
from moejax_kernels import KVCache, Selection, paged_attention, select_blocks, sparse_attention
from tests.support.figures import report

pytestmark = pytest.mark.gpu

CONTEXT, PAGES = 32768, 256


def sparse(arrays, batch):
    q, cache, index_q, index_keys = arrays
    return sparse_attention(q, cache, batch, select_blocks(index_q, index_keys, batch, Selection()))


def dense(arrays, batch):
    return paged_attention(*arrays[:2], batch)


@pytest.mark.parametrize(("attend", "tokens"), [(sparse, 8192), (dense, 8192), (dense, 512)])
def test_idle_slots_cost_little(attend, tokens):
    cache = KVCache(*(noise(seed, (PAGES, 4, 128, 128)) for seed in (0, 1)))
    index = noise(3, (tokens, 4, 128)), noise(4, (PAGES, 1, 128, 128))
    arrays = noise(2, (tokens, 64, 128)), cache, *index

    def microseconds(idle):
        table = jnp.asarray(np.tile(np.arange(PAGES, dtype=np.int32), (1 + idle, 1)))
        _, batch = prefill_inputs([Span([0] * tokens, CONTEXT - tokens)] + [IDLE] * idle, table, 1)
        return time_us(attend, arrays, [jax.device_put(batch)])

    alone, beside = microseconds(0), microseconds(127)
    report(attention=attend.__name__, tokens=tokens, us=round(alone, 1), idle_us=round(beside, 1))
    assert beside <= 1.1 * alone
