"""A pass over whole, padded sequences that keeps no cache: what `forward` and `loss` run."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from moejax_kernels import RaggedBatch
from moejax_kernels.errors import ArgumentError
from moejax_models.cache import as_floats, pages_for
from moejax_models.context import Step
from moejax_models.point_names import ModelPoints, Point
from moejax_models.points import Points

LOSS_ROWS = 512  # The most rows of logits that the loss holds at once.


class Packing(NamedTuple):
    """Lays the tokens of padded sequences end to end, so that padding takes no expert's time.

    Attributes:
        mask: bool [T] or [B, T], which is False for padding.
        order: int32 [B * T], the token that each packed row holds. The padding comes last.
    """

    mask: jax.Array
    order: jax.Array

    @classmethod
    def of(cls, mask: Any, shape: tuple[int, ...]) -> "Packing":
        mask = jnp.ones(shape, bool) if mask is None else _shaped("mask", mask, shape) != 0
        return cls(mask, jnp.argsort(~mask.ravel()))

    @property
    def batch(self) -> RaggedBatch:
        width = self.mask.shape[-1]
        lengths = self.mask.reshape(-1, width).sum(1, dtype=jnp.int32)
        table = jnp.arange(len(lengths) * pages_for(width), dtype=jnp.int32)
        starts = jnp.pad(jnp.cumsum(lengths), (1, 0))
        return RaggedBatch(starts, lengths, table.reshape(len(lengths), -1), max_query_len=width)

    def pack(self, array: jax.Array) -> jax.Array:
        """[B, T, ...] -> [B * T, ...], with zeros for the padding."""
        rows = self._masked(array).reshape(-1, *array.shape[self.mask.ndim :])
        return rows.at[self.order].get(unique_indices=True)

    def unpack(self, rows: jax.Array) -> jax.Array:
        """[B * T, ...] -> [B, T, ...], with zeros for the padding."""
        rows = rows.at[jnp.argsort(self.order)].get(unique_indices=True)
        return self._masked(rows.reshape(*self.mask.shape, *rows.shape[1:]))

    def _masked(self, array: jax.Array) -> jax.Array:
        return jnp.where(jnp.expand_dims(self.mask, range(self.mask.ndim, array.ndim)), array, 0)


class Pass(NamedTuple):
    """The final hidden states [B * T, hidden] as packed, and each recorded point [B, T, ...]."""

    hidden: jax.Array
    packing: Packing
    values: dict[str, jax.Array]


def run(
    model: Any, inputs: Any, mask: Any, values: str | Iterable[str], add: Mapping[str, Any]
) -> Pass:
    """Runs a `Decoder`. A backward pass computes each layer again, in place of keeping it."""
    if model.options.parallel.devices > 1:
        raise ArgumentError("forward and loss need a model that is on one device")
    x = _embeddings(model, jnp.asarray(inputs))
    packing, width = Packing.of(mask, x.shape[:-1]), x.shape[-2]
    points = ModelPoints(model.config, width)
    patterns = [values] if isinstance(values, str) else values
    recorded = [point for pattern in patterns for point in _before_head(points.find(pattern))]
    edits: dict[int, dict[str, Any]] = collections.defaultdict(dict)
    for pattern, array in add.items():
        for point in _before_head(points.find_editable(pattern)):
            if point.name in edits[point.layer]:
                raise ArgumentError(f"add names {point} twice")
            shape = *packing.mask.shape, *points.shape(point, width)
            rows = packing.pack(_shaped(f"add[{pattern!r}]", array, shape, broadcast=True))
            edits[point.layer][point.name] = jax.tree_util.Partial(_add, rows)

    def hooks(layer: int, step: Step) -> Step:
        names = frozenset(point.name for point in recorded if point.layer == layer)
        rows = jnp.where(step.positions >= 0, jnp.arange(len(step.positions)), -1)
        return dataclasses.replace(step, point=Points(edits[layer], names, rows=rows, keys=width))

    batch = packing.batch
    cache = as_floats(model.empty_cache(batch.page_table.size, len(batch.lengths), allow_fp8=False))
    output = model(packing.pack(x), batch, cache, hooks, rematerialize=True)

    def value_of(point: Point) -> jax.Array:
        if point.name not in output.points[point.layer]:
            raise ArgumentError(f"{point} is inside a module of your own, which does not give it")
        rows = output.points[point.layer][point.name]
        return packing.unpack(rows[..., : points.shape(point, width)[-1]])

    return Pass(output.hidden, packing, {str(point): value_of(point) for point in recorded})


def next_token_loss(model: Any, result: Pass, tokens: Any, weights: Any) -> jax.Array:
    """The weighted mean of each token's negative log-probability after the tokens before it."""
    packing, shape = result.packing, result.packing.mask.shape
    tokens = _shaped("tokens", tokens, shape)
    if not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise ArgumentError(f"loss takes token ids; got {tokens.dtype}")
    weights = jnp.ones(shape) if weights is None else _shaped("weights", weights, shape)
    follows = Step.of(packing.batch, tokens.size).positions > 0
    weights = jnp.where(follows, packing.pack(weights.astype(jnp.float32)), 0)
    size = min(LOSS_ROWS, tokens.size)

    def in_chunks(rows: jax.Array) -> jax.Array:
        padded = jnp.pad(rows, [(0, -len(rows) % size)] + [(0, 0)] * (rows.ndim - 1))
        return padded.reshape(-1, size, *rows.shape[1:])

    @jax.checkpoint
    def chunk_loss(chunk: tuple[jax.Array, ...]) -> jax.Array:
        hidden, targets, weights = chunk
        logits = model.logits(hidden)
        is_target = jnp.arange(logits.shape[1]) == targets[:, None]
        losses = jax.nn.logsumexp(logits, 1) - jnp.where(is_target, logits, 0).sum(1)
        return (jnp.where(is_target.any(1), losses, jnp.nan) * weights).sum()

    # Each row predicts the next one.
    targets = jnp.where(weights != 0, packing.pack(tokens), 0)
    rows = result.hidden, jnp.roll(targets, -1), jnp.roll(weights, -1)
    total = lax.map(chunk_loss, tuple(map(in_chunks, rows))).sum()
    return total / jnp.where(weights.any(), weights.sum(), 1)


def _embeddings(model: Any, inputs: jax.Array) -> jax.Array:
    """The first layer's input [T, hidden] or [B, T, hidden]."""
    hidden, is_ids = model.config.hidden_size, jnp.issubdtype(inputs.dtype, jnp.integer)
    fits = inputs.ndim in (1, 2) if is_ids else inputs.ndim in (2, 3) and inputs.shape[-1] == hidden
    if not fits or not inputs.size:
        raise ArgumentError(
            f"the inputs must be token ids [T] or [B, T], or embeddings [T, {hidden}] or "
            f"[B, T, {hidden}]; got {inputs.dtype} of shape {inputs.shape}"
        )
    if not is_ids:
        return inputs.astype(model.dtype)
    known = (inputs >= 0) & (inputs < model.config.vocab_size)  # Traced ids cannot be refused.
    return jnp.where(known[..., None], model.embed(inputs), jnp.nan)


def _shaped(name: str, value: Any, shape: tuple[int, ...], broadcast: bool = False) -> jax.Array:
    array = jnp.asarray(value)
    sizes = zip(array.shape[::-1], shape[::-1], strict=False)
    broadcasts = array.ndim <= len(shape) and all(size in (1, wanted) for size, wanted in sizes)
    if not (broadcasts if broadcast else array.shape == shape):
        raise ArgumentError(f"{name} must have shape {shape}; got {array.shape}")
    return jnp.broadcast_to(array, shape)


def _before_head(points: list[Point]) -> list[Point]:
    if kept := [point for point in points if point.name != "logits"]:
        return kept
    raise ArgumentError("the logits are forward's own result, and loss never holds them")


def _add(rows: jax.Array, value: jax.Array) -> jax.Array:
    """Block scores go on to the end of the last page, so they may be wider than `rows`."""
    return value.at[..., : rows.shape[-1]].add(rows.astype(value.dtype))
