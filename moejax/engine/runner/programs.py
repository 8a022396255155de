"""The compiled programs of the head and of the decode loop, which writes the cache in place."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from moejax.engine.runner.inputs import DecodeState
from moejax.engine.runner.limits import MAX_DECODE_STEPS
from moejax.engine.runner.program import program
from moejax.engine.runner.sampling import Samples, Sampling, after_tokens, logprobs_of, sample
from moejax.probes.capture import (
    BatchProbes,
    Buffers,
    edited_logits,
    empty_buffers,
    probed_forward,
    write_rows,
)
from moejax.probes.edits import RowEdits
from moejax_kernels import RaggedBatch
from moejax_models.cache import Cache, with_state_copied
from moejax_models.decoder import Decoder

# With WHILE added to XLA's defaults, the whole loop is one CUDA graph, and no step waits for the
# host. In the graph, a kernel waits only for those that touch its buffers, so a shared expert runs
# beside the routed ones. While it is profiled, XLA would by default run without the graph.
_IN_GRAPH = "CONDITIONAL,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,FUSION,WHILE"
DECODE_OPTIONS = {
    "xla_gpu_enable_command_buffer": _IN_GRAPH,
    "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",
    "xla_enable_command_buffers_during_profiling": True,
    # When the cache fills the memory, XLA would compute RoPE's angles again in every layer.
    "xla_disable_hlo_passes": "rematerialization",
}


@program(lambda **_: "the copy of a recurrent state")
def copy_states(model: Decoder, cache: Cache, pairs: jax.Array, count: jax.Array) -> tuple[Cache]:
    """Copies states from one slot to another, for the first `count` of the `pairs` [slots, 2]."""
    return (lax.fori_loop(0, count, lambda n, cache: with_state_copied(cache, *pairs[n]), cache),)


@program(lambda num_generated, **_: f"sampling for batch {len(num_generated)}")
def first_token(
    model: Decoder, hidden: jax.Array, edits: RowEdits | None, sampling: Sampling,
    num_generated: jax.Array,
) -> Samples:  # fmt: skip
    """Samples a token [B] from each prompt's last hidden state, the first B rows of `hidden`.

    `num_generated` [B] counts the tokens that each sequence generated before it was preempted.
    """
    scores = edited_logits(model, hidden[: len(num_generated)], edits)
    return sample(scores, sampling, num_generated)


@program(lambda hidden, **_: f"the head for {len(hidden)} tokens")
def logits(model: Decoder, hidden: jax.Array, edits: RowEdits | None) -> jax.Array:
    """Final hidden states [T, hidden] -> logits [T, vocabulary]."""
    return edited_logits(model, hidden, edits)


@program(lambda residual, **_: f"the logit lens for {len(residual)} tokens")
def unembed(model: Decoder, residual: jax.Array) -> jax.Array:
    """A residual stream [T, hidden] -> logits [T, vocabulary]."""
    return model.unembed(residual)


@program(lambda tokens, **_: f"scoring for {len(tokens)} tokens")
def token_logprobs(
    model: Decoder, hidden: jax.Array, edits: RowEdits | None, tokens: jax.Array
) -> tuple[jax.Array, ...]:
    """The log-probabilities [T] of `tokens` [T] after `hidden`, and whether each is the argmax."""
    scores = edited_logits(model, hidden, edits)
    return logprobs_of(tokens, scores), scores.argmax(1) == tokens


@program(lambda page_table, **_: f"the decode loop for batch {len(page_table)}", DECODE_OPTIONS)
def decode(
    model: Decoder,
    cache: Cache,
    state: DecodeState,
    page_table: jax.Array,
    sampling: Sampling,
    stop_tokens: jax.Array,
    steps: jax.Array,
    probes: BatchProbes | None = None,
) -> tuple[Cache, Samples, Buffers]:
    """Generates up to `steps` tokens for each slot, without returning to Python.

    A slot goes idle after its last token or one of its `stop_tokens` [B, S], and the loop ends
    early once all are idle. It returns the cache; the samples [MAX_DECODE_STEPS, B], in which a
    slot's entries after its last mean nothing; and what was recorded, by place in the window.
    """
    width = len(state.last_token)
    forward = probed_forward(model, probes and dataclasses.replace(probes, rows_are_slots=True))

    def batch_of(state: DecodeState) -> RaggedBatch:
        starts, lengths = jnp.arange(width + 1, dtype=jnp.int32), state.length
        return RaggedBatch(starts, lengths * (state.remaining > 0), page_table, max_query_len=1)

    def is_unfinished(carry: Any) -> jax.Array:
        step, state, *_ = carry
        return (step < steps) & (state.remaining > 0).any()

    def decode_step(carry: Any) -> Any:
        step, state, penalties, cache, history, buffers = carry
        is_active, batch = state.remaining > 0, batch_of(state)
        output, recorded, edits = forward(state.last_token, batch, cache)
        scores = edited_logits(model, output.hidden, edits)
        new = sample(scores, sampling.with_penalties(penalties), state.num_generated)
        continues = is_active & (new.tokens[:, None] != stop_tokens).all(1)
        remaining = (state.remaining - 1) * continues
        return (
            step + 1,
            DecodeState(new.tokens, state.length + 1, state.num_generated + 1, remaining),
            after_tokens(penalties, new.tokens[:, None]),
            output.cache,
            jax.tree.map(lambda every, one: every.at[step].set(one), history, new),
            write_rows(buffers, recorded, batch, probes),
        )

    history = Samples.zeros((MAX_DECODE_STEPS, width), sampling.top_logprobs)
    buffers = empty_buffers(probes, lambda: forward(state.last_token, batch_of(state), cache))
    start = jnp.int32(0), state, sampling.penalties, cache, history, buffers
    return lax.while_loop(is_unfinished, decode_step, start)[3:]
