"""Finds where and why two variants of a model diverge, by running one on the other's trace.

Errors pile up from layer to layer, so a fault hides among them. It stands out when each of B's
layers is given A's input and A's choices, since only the layer's own error is then left.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from moejax.analysis.divergence import Divergence
from moejax.analysis.rounding_error import RoundingError, expected_error
from moejax.engine.request import Request
from moejax.engine.runner.limits import LOGIT_ROWS
from moejax.language_model import LanguageModel
from moejax.probes.intervention import Intervention
from moejax.probes.recording import Record, Trace
from moejax.probes.request_probe import Job
from moejax.text.prompts import Prompt
from moejax_kernels.errors import ArgumentError
from moejax_models.config import ModelConfig, expert_layers
from moejax_models.layers.selection import sparse_layers

_MARGIN = 3  # How many times the expected rounding error is a fault.
_MIN_TOKENS = 3  # The fewest tokens in a group whose median error counts.


def diverge(a: LanguageModel, b: LanguageModel, prompt: Prompt) -> Divergence:
    """Compares two variants of a model, such as formats, backends or meshes, on one prompt.

    A is the reference, and tokenizes the prompt. It runs once, and B four times.
    """
    for lm in (a, b):
        if not isinstance(lm, LanguageModel):
            raise ArgumentError(f"diverge takes two models from moejax.load; got {lm!r:.60}")
    record = _common_record(a.model.config, b.model.config)
    ids = b.loaded.encoder.encode(a.loaded.encoder.encode(prompt, "the prompt", 0), "the prompt", 0)
    want, last = _run(a, ids, record), len(a.model.config.layers)
    final = want.hidden[last]
    if not np.isfinite(final).all():
        raise ArgumentError("A is the reference, and its hidden states are not finite")
    boundaries = range(1, len(want.hidden))
    levels = expected_error(*(m.loaded.plan.target.whole for m in (a, b)))

    def compare_run(pinned: bool) -> tuple[np.ndarray, float, list[np.ndarray]]:
        got = _run(b, ids, record, want, pinned=pinned)
        errors = [_median(_gap(got, want, n), _norms(want.hidden[n])) for n in boundaries]
        shares = [
            np.array(
                [_changed(w[n], g[n]).mean() if n in w else np.nan for n in range(len(boundaries))]
            )
            for w, g in ((want.experts, got.experts), (want.blocks, got.blocks))
        ]
        return np.array(errors), _compare_logits(a, final, b, got.hidden[last])[0], shares

    (error, kl, changed), (pinned_error, pinned_kl, _) = compare_run(False), compare_run(True)
    alone = _run(b, ids, record, want, pinned=True, patched=True)
    choosing = _run(b, ids, record, want, patched=True)
    head_error = _compare_logits(a, final, b, final)[1]
    flipped = np.flatnonzero((np.nan_to_num(changed) > 0).any(0))
    differs = np.flatnonzero(error)
    verdict: tuple[str, Any, str]
    if fault := next(_faults(want, alone, choosing, head_error, levels), None):
        verdict = "fault", *fault
    elif flipped.size and pinned_kl < kl / 2:
        first, share = flipped[0], 1 - pinned_kl / kl
        reason = f"rounding tips near-ties from layer {first} on, for {share:.0%} of the KL."
        verdict = "flipped choices", first, reason
    elif differs.size or kl:
        start = f"from layer {differs[0]} on" if differs.size else "in a few tokens or the head"
        reason = f"they differ {start}, and no layer by more than its formats explain."
        verdict = "rounding", differs[0] if differs.size else None, reason
    else:
        verdict = "identical", None, "no layer differs, and neither do the logits."
    return Divergence(
        verdict=verdict[0],
        layer=None if verdict[1] is None else int(verdict[1]),
        reason=verdict[2],
        error=error,
        pinned_error=pinned_error,
        own_error=np.array([_median(_gap(alone, want, n), _added(want, n)) for n in boundaries]),
        changed_experts=changed[0],
        changed_blocks=changed[1],
        kl=kl,
        pinned_kl=pinned_kl,
    )


def _common_record(a: ModelConfig, b: ModelConfig) -> Record:
    def sizes(config: ModelConfig) -> Any:
        moes = {n: (moe.experts, moe.routing.top_k) for n, moe in expert_layers(config).items()}
        return config.vocab_size, config.hidden_size, len(config.layers), moes

    def selections(config: ModelConfig) -> Any:
        return {n: (one.index_dim, one.selection) for n, one in sparse_layers(config).items()}

    if sizes(a) != sizes(b):
        raise ArgumentError("diverge needs two variants of one model, and these differ in size")
    blocks = bool(selections(a)) and selections(a) == selections(b)
    return Record(experts=bool(expert_layers(a)), blocks=blocks, hidden="all")


def _run(
    lm: LanguageModel, ids: list[int], record: Record, other: Trace | None = None, *,
    pinned: bool = False, patched: bool = False,
) -> Trace:  # fmt: skip
    """Traces one pass. `pinned` replays the `other` trace's choices, and `patched` its stream."""
    pinning = Intervention(replay=other if record.experts or record.blocks else None)
    # With the pinning request beside it, a free one compiles to the same program.
    probe = lm.loaded.probes([Job(len(ids), pinning), Job(len(ids))], record)[not pinned]
    assert probe is not None
    if other is not None and patched:
        probe.replay = probe.replay | {"input": np.stack(list(other.hidden.values()), 1)}
    lm.loaded.engine.run_all([Request(ids, probe)])
    trace = probe.trace(ids)
    assert trace is not None
    return trace


def _faults(
    want: Trace, alone: Trace, choosing: Trace, head_error: float, levels: RoundingError
) -> Iterator[tuple[int | None, str]]:
    """Yields each fault's layer and description, in the model's order.

    The run `alone` was given A's inputs and choices, and the run `choosing` only A's inputs.
    """
    if not (_gap(alone, want, 0) <= _MARGIN * levels.matmul * _norms(want.hidden[0])).all():
        yield None, "the embeddings differ."
    for n, level in enumerate(levels.layers):
        gap, added = _gap(alone, want, n + 1), _added(want, n + 1)
        if not np.isfinite(gap).all():
            yield n, f"layer {n} gives numbers that are not finite."
        excess = gap / (level * added + levels.stream * _norms(want.hidden[n + 1]) + 1e-30)
        groups = dict(_groups(want, n))
        worst = max(groups, key=lambda name: np.median(excess[groups[name]]))
        if np.median(excess[groups[worst]]) > _MARGIN:
            which = "its tokens" if np.median(excess) > _MARGIN else worst
            size = _median(gap[groups[which]], added[groups[which]])
            found = f"on A's input and choices, layer {n} is off by {size:.2g} for {which}"
            yield n, f"{found}, where rounding explains about {level:.2g}."
        tokens = np.ones(len(want), bool)
        for kind in ("blocks", "experts"):
            if n in getattr(want, kind):
                changed = _changed(*(getattr(t, kind)[n] for t in (want, choosing)))[tokens]
                # Relative noise of e in the scores flips a fraction of about e of the choices.
                if changed.sum() > _MARGIN * (level * changed.size + 1):
                    found = f"on A's input, layer {n} chooses {changed.mean():.0%} of its {kind}"
                    yield n, f"{found} otherwise, where rounding explains about {level:.1%}."
                tokens[tokens] = ~changed.any(tuple(range(1, changed.ndim)))
    if not head_error <= _MARGIN * levels.matmul:
        yield None, f"on A's input, the last norm and the head are off by {head_error:.2g}."


def _groups(trace: Trace, layer: int) -> Iterator[tuple[str, np.ndarray]]:
    """Yields named groups of tokens, since a fault may affect only one group."""
    positions = np.arange(len(trace))
    yield "its tokens", positions
    for part in np.array_split(positions, 8):
        if len(part) >= _MIN_TOKENS:
            yield f"positions {part[0]} to {part[-1]}", part
    for expert in range(trace.expert_count or 0) if layer in trace.experts else ():
        if len(own := positions[(trace.experts[layer] == expert).any(1)]) >= _MIN_TOKENS:
            yield f"the tokens of expert {expert}", own


def _compare_logits(
    a: LanguageModel, final_a: np.ndarray, b: LanguageModel, final_b: np.ndarray
) -> tuple[float, float]:
    """Returns the mean KL and the logits' median error, from the last streams [tokens, hidden]."""
    from scipy.special import log_softmax  # Imported late, since it is slow to import.

    kls, errors = [], []
    for rows in (slice(first, first + LOGIT_ROWS) for first in range(0, len(final_a), LOGIT_ROWS)):
        want, got = a.unembed(final_a[rows]), b.unembed(final_b[rows])
        p, q = (log_softmax(logits.astype(np.float64), 1) for logits in (want, got))
        kls += (np.exp(p) * (p - q)).sum(1).tolist()
        errors += (_norms(got - want) / _norms(want)).tolist()
    return float(np.maximum(np.mean(kls), 0)), float(np.median(errors))


def _changed(want: np.ndarray, got: np.ndarray) -> np.ndarray:
    """Whether each of the choices `want` [..., k] is missing from those of `got`."""
    # Each row gets a range of its own. Comparing all pairs would take k * k bytes for each token.
    rows = np.arange(want[..., 0].size, dtype=np.int64).reshape(*want.shape[:-1], 1)
    offsets = rows * (int(max(want.max(), got.max())) + 2)
    return (want >= 0) & ~np.isin(want + offsets, got + offsets)


def _gap(got: Trace, want: Trace, layer: int) -> np.ndarray:
    return _norms(got.hidden[layer] - want.hidden[layer])


def _added(trace: Trace, layer: int) -> np.ndarray:
    """The size of what the layer before `layer` added, for each token."""
    return _norms(trace.hidden[layer] - trace.hidden[layer - 1])


def _median(gaps: np.ndarray, sizes: np.ndarray) -> float:
    return float(np.median(gaps / (sizes + 1e-30)))


def _norms(rows: np.ndarray) -> np.ndarray:
    return np.linalg.norm(rows, axis=1)
