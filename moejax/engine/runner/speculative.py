"""Speculative decoding: the compiled programs and the runner of a model with a draft.

In a round, the draft proposes k tokens and the target verifies them in one pass. Both sample with
the same random numbers at each position of the output, and a draft token is accepted if the target
sampled it too. The output is therefore the target's own, whatever the draft does.

Rolling back moves no data. A rejected token leaves keys, values and index keys past its sequence's
length, where nothing reads them and later tokens overwrite them.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from moejax.engine.runner.flat_model import FlatModel
from moejax.engine.runner.inputs import DecodeState, Span
from moejax.engine.runner.limits import MAX_DECODE_STEPS, Limits
from moejax.engine.runner.model_runner import ModelRunner, Sampled
from moejax.engine.runner.prefill import Prefilled, prefill
from moejax.engine.runner.program import program
from moejax.engine.runner.programs import DECODE_OPTIONS
from moejax.engine.runner.sampling import Samples, Sampling, after_tokens, sample
from moejax.engine.runner.spmd import new_cache
from moejax.probes.capture import (
    BatchProbes,
    Buffers,
    edited_logits,
    empty_buffers,
    probed_forward,
    write_rows,
)
from moejax_kernels import RaggedBatch
from moejax_kernels.paging import locate
from moejax_models.cache import Cache
from moejax_models.decoder import Decoder, Output
from moejax_models.eagle import Draft


class SpeculativeRunner(ModelRunner):
    """Each of its decode steps is a round, in which the draft proposes up to `draft_tokens`."""

    def __init__(self, model: Decoder, limits: Limits, draft: Draft, draft_tokens: int) -> None:
        super().__init__(model, limits)
        self.draft, self._flat_draft = draft, FlatModel.of(draft)
        # The draft's cache at a position depends on the token after it.
        self.tokens_per_step, self.lookahead = draft_tokens + 1, 1

    def close(self) -> None:
        super().close()
        for array in self._flat_draft.arrays:
            array.delete()

    def _new_cache(self) -> Any:
        sizes = self._pages, self.limits.max_batch, self.tokens_per_step
        return new_cache(_empty_caches, sizes, self._flat.whole, self._flat_draft)

    def _prefill(
        self, cache: Any, tokens: Any, batch: Any, spans: Sequence[Span], probes: BatchProbes
    ) -> tuple[Any, Prefilled]:
        done = prefill(
            self._flat, cache.target, tokens, batch, probes, self.draft.draft_config.taps
        )
        next_tokens = np.array([span.next_token or 0 for span in spans], np.int32)
        chunk = done.output._replace(cache=()), tokens, batch, next_tokens
        (own,) = prefill_draft(self._flat.whole, self._flat_draft, cache[1:], *chunk)
        return jax.block_until_ready(Caches(done.output.cache, *own)), done

    def _decode_program(self) -> tuple[Any, ...]:
        return decode, self._flat.whole, self._flat_draft

    def _sampled(self, results: "Round", slot: int) -> list[Sampled]:
        (tokens, logprobs, *top), *counts = jax.tree.map(lambda array: array[:, slot], results)
        tops = [None] * len(tokens) if top[0] is None else zip(*top, strict=True)
        rounds = zip(*(array.tolist() for array in (tokens, logprobs, *counts)), tops, strict=True)
        return [Sampled(new[: n + 1], own, best, k, n) for new, own, k, n, best in rounds]


class Backlog(NamedTuple):
    """For each slot, the last positions that the target has run and the draft has not.

    Attributes:
        features: [slots, k + 1, hidden].
        tokens: int32 [slots, k + 1], the token after each. The last is the slot's `last_token`.
        size: int32 [slots], how many positions there are.
    """

    features: jax.Array
    tokens: jax.Array
    size: jax.Array


class Caches(NamedTuple):
    """The two models' caches, which use the same pages."""

    target: Cache
    draft: Cache
    backlog: Backlog


class Round(NamedTuple):
    """The target's samples [B, k + 1], of which `accepted` + 1 are kept.

    `drafted` and `accepted` [B] count draft tokens.
    """

    samples: Samples
    drafted: jax.Array
    accepted: jax.Array


def _empty_caches(model: Decoder, draft: Draft, pages: int, slots: int, span: int) -> Caches:
    features = jnp.zeros((slots, span, model.config.hidden_size), model.dtype)
    backlog = Backlog(features, jnp.zeros((slots, span), jnp.int32), jnp.zeros(slots, jnp.int32))
    return Caches(model.empty_cache(pages), draft.empty_cache(pages), backlog)


@program(lambda tokens, **_: f"the draft's prefill for {len(tokens)} tokens")
def prefill_draft(
    model: Decoder, draft: Draft, cache: tuple[Cache, Backlog], target: Output, tokens: jax.Array,
    batch: RaggedBatch, next_tokens: jax.Array,
) -> tuple[tuple[Cache, Backlog]]:  # fmt: skip
    """Follows the `target`'s prefill of a chunk. `next_tokens` [B] has the token after each span.

    At a prompt's end that token is not known yet, so the first round runs the position again.
    """
    features, last, is_active = draft.features(target), batch.starts[1:] - 1, batch.lengths > 0
    ends = jnp.where(is_active, last, len(tokens))
    shifted = jnp.roll(tokens, -1).at[ends].set(next_tokens, mode="drop")
    draft_cache, backlog = cache
    _, draft_cache = draft(model, shifted, features, batch, draft_cache)
    slots = jnp.where(is_active, jnp.arange(len(last)), len(backlog.size))
    backlog = backlog._replace(
        features=backlog.features.at[slots, 0].set(features[last], mode="drop"),
        size=backlog.size.at[slots].set(1, mode="drop"),
    )
    return ((draft_cache, backlog),)


@program(
    lambda page_table, **_: f"the decode loop with the draft for batch {len(page_table)}",
    DECODE_OPTIONS,
)
def decode(
    model: Decoder, draft: Draft, cache: Caches, state: DecodeState, page_table: jax.Array,
    sampling: Sampling, stop_tokens: jax.Array, rounds: jax.Array,
    probes: BatchProbes | None = None,
) -> tuple[Caches, Round, Buffers]:  # fmt: skip
    """`programs.decode` by rounds, which it returns stacked: [MAX_DECODE_STEPS, ...]."""
    width, span = len(state.last_token), cache.backlog.tokens.shape[1]
    forward = probed_forward(model, probes)

    def is_unfinished(carry: Any) -> jax.Array:
        number, state, *_ = carry
        return (number < rounds) & (state.remaining > 0).any()

    def run_round(carry: Any) -> Any:
        number, state, penalties, cache, history, buffers = carry
        now = sampling.with_penalties(penalties)
        is_active, drafted = state.remaining > 0, jnp.clip(state.remaining - 1, 0, span - 1)
        proposed, draft_cache = _propose(model, draft, cache, state, drafted, page_table, now)

        # Verify.
        batch, slot, offset = _pack(
            (drafted + 1) * is_active, state.length + drafted, page_table, span
        )
        inputs = jnp.concatenate([state.last_token[:, None], proposed], 1)[slot, offset]
        output, recorded, edits = forward(inputs, batch, cache.target)
        index, by_row = jnp.arange(span), jax.tree.map(lambda setting: setting[slot], now)
        # A row's penalties count the draft tokens up to its own.
        earlier = after_tokens(by_row.penalties, proposed[slot], index[:-1] < offset[:, None])
        scores = edited_logits(model, output.hidden, edits)
        sampled = sample(scores, by_row.with_penalties(earlier), state.num_generated[slot] + offset)
        rows = jnp.minimum(batch.starts[:-1, None] + index, len(slot) - 1)
        samples, features = jax.tree.map(lambda a: a[rows], (sampled, draft.features(output)))
        tokens = samples.tokens

        # Accept the longest run of draft tokens that the target agrees with, and one more.
        agrees = (proposed == tokens[:, :-1]) & (index[:-1] < drafted[:, None])
        accepted = jnp.cumprod(agrees, 1, jnp.int32).sum(1)
        stops = (tokens[:, :, None] == stop_tokens[:, None]).any(2) & (index <= accepted[:, None])
        count, token = accepted + 1, tokens[jnp.arange(width), accepted]
        remaining = (state.remaining - count) * (is_active & ~stops.any(1))
        new, result = Backlog(features, tokens, count), Round(samples, drafted, accepted)
        backlog = jax.tree.map(lambda old, new: old.at[:width].set(new), cache.backlog, new)
        return (
            number + 1,
            DecodeState(token, state.length + count, state.num_generated + count, remaining),
            after_tokens(penalties, tokens, index <= accepted[:, None]),
            Caches(output.cache, draft_cache, backlog),
            jax.tree.map(lambda every, new: every.at[number].set(new), history, result),
            write_rows(buffers, recorded, batch, probes),
        )

    counts = jnp.zeros((MAX_DECODE_STEPS, width), jnp.int32)
    history = Round(Samples.zeros((*counts.shape, span), sampling.top_logprobs), counts, counts)
    batch, slot, _ = _pack(state.remaining, state.length, page_table, span)  # Only shapes count.
    buffers = empty_buffers(probes, lambda: forward(slot, batch, cache.target))
    start = jnp.int32(0), state, sampling.penalties, cache, history, buffers
    return lax.while_loop(is_unfinished, run_round, start)[3:]


def _propose(
    model: Decoder, draft: Draft, cache: Caches, state: DecodeState, drafted: jax.Array,
    page_table: jax.Array, sampling: Sampling,
) -> tuple[jax.Array, Cache]:  # fmt: skip
    """Returns the draft tokens [B, k], of which each slot uses `drafted` [B], and the new cache."""
    backlog, (width, span) = cache.backlog, (len(state.last_token), cache.backlog.tokens.shape[1])
    count = backlog.size[:width] * (state.remaining > 0)
    batch, slot, offset = _pack(count, state.length - 1, page_table, span)
    is_last = offset == count[slot] - 1
    tokens = jnp.where(is_last, state.last_token[slot], backlog.tokens[slot, offset])
    output, draft_cache = draft(model, tokens, backlog.features[slot, offset], batch, cache.draft)

    def pick(output: jax.Array, penalties: Any, step: jax.Array | int) -> jax.Array:
        now = dataclasses.replace(sampling, penalties=penalties, top_logprobs=0)
        return sample(draft.logits(model, output), now, state.num_generated + step).tokens

    def draft_step(carry: Any, step: jax.Array) -> Any:
        output, draft_cache, penalties = carry
        token, lengths = pick(output, penalties, step), (state.length + step) * (step + 1 < drafted)
        batch = RaggedBatch(jnp.arange(width + 1, dtype=jnp.int32), lengths, page_table, 1)
        output, draft_cache = draft(model, token, draft.as_features(output), batch, draft_cache)
        return (output, draft_cache, after_tokens(penalties, token[:, None])), token

    start = output[batch.starts[1:] - 1], draft_cache, sampling.penalties
    steps = jnp.arange(span - 2, dtype=jnp.int32)
    (output, draft_cache, penalties), proposed = lax.scan(draft_step, start, steps)
    return jnp.concatenate([proposed, pick(output, penalties, span - 2)[None]]).T, draft_cache


def _pack(
    counts: jax.Array, lengths: jax.Array, page_table: jax.Array, span: int
) -> tuple[RaggedBatch, jax.Array, jax.Array]:
    """Packs up to `span` rows per slot. Returns their batch, and each row's slot and offset."""
    starts = jnp.pad(jnp.cumsum(counts), (1, 0))
    row = jnp.arange(len(counts) * span, dtype=jnp.int32)
    batch = RaggedBatch(starts, lengths * (counts > 0), page_table, max_query_len=span)
    slot, _ = locate(batch, len(row))
    return batch, slot, jnp.minimum(row - starts[slot], span - 1)
