"""Helpers that the Triton attention kernels share: ragged tiles, the online softmax, merging."""

import dataclasses

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from moejax_kernels import devices, triton_launch
from moejax_kernels.paging import RaggedBatch
from moejax_kernels.powers import previous_power_of_2

LOG2_E = 1.4426950408889634  # Logits are kept in base 2, which the hardware exponentiates.
MASKED = tl.constexpr(-1e30)  # Finite, so that a row with nothing to see yet gives no NaN.


@dataclasses.dataclass(frozen=True)
class AttentionTile:
    """The query rows per tile, the keys per step, the warps, and the pipeline's stages."""

    rows: int
    keys: int
    warps: int
    stages: int

    @property
    def launch(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


def batch_sizes(batch: RaggedBatch, tokens: int) -> dict[str, int]:
    """The constants that `find_tile` needs."""
    sequences = len(batch.lengths)
    return {"T": tokens, "B": sequences, "B_PADDED": triton.next_power_of_2(sequences + 1)}


@triton.jit
def find_tile(
    index: tl.tensor, starts_ptr: tl.tensor, lengths_ptr: tl.tensor, T: tl.constexpr,
    B: tl.constexpr, B_PADDED: tl.constexpr, TOKENS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Tile `index` of a ragged batch split into tiles of TOKENS rows, none across two sequences.

    Returns its sequence, first row, number of rows, and first position. The padding is sequence B,
    with negative positions. A tile past the end has no rows.
    """
    b = tl.arange(0, B_PADDED)
    start = tl.load(starts_ptr + b, b <= B, T)
    end = tl.load(starts_ptr + b + 1, b < B, T)
    length = tl.load(lengths_ptr + b, b < B, 0)
    tiles = (end - start + TOKENS - 1) // TOKENS
    local = index - (tl.cumsum(tiles, 0) - tiles)
    mine = (local >= 0) & (local < tiles)
    first = start + local * TOKENS
    return (
        tl.sum(tl.where(mine, b, 0), 0),
        tl.sum(tl.where(mine, first, 0), 0),
        tl.sum(tl.where(mine, tl.minimum(end - first, TOKENS), 0), 0),
        tl.sum(tl.where(mine, length - (end - first), 0), 0),
    )


@triton.jit
def softmax_step(
    top: tl.tensor, total: tl.tensor, out: tl.tensor, logits: tl.tensor, v: tl.tensor,
    scale: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Adds unscaled logits [rows, keys] and values [keys, D] to a running softmax."""
    new_top = tl.maximum(top, tl.max(logits, 1) * scale)
    p = tl.exp2(logits * scale - new_top[:, None])
    decay = tl.exp2(top - new_top)
    return new_top, total * decay + tl.sum(p, 1), tl.dot(p.to(v.dtype), v, out * decay[:, None])


@triton.jit
def load_scales(scales_ptr: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """What the stored keys and values are multiplied by."""
    key_scale, value_scale = 1.0, 1.0
    if scales_ptr is not None:
        key_scale, value_scale = tl.load(scales_ptr), tl.load(scales_ptr + 1)
    return key_scale, value_scale


@triton.jit
def store_split(
    out_ptr: tl.tensor, weights_ptr: tl.tensor, row: tl.tensor, real: tl.tensor, top: tl.tensor,
    total: tl.tensor, out: tl.tensor, D: tl.constexpr,
) -> None:  # fmt: skip
    """Ends a running softmax: stores its outputs [rows, D] and the log2 of its sums [rows]."""
    total = tl.where(total == 0, 1.0, total)
    at = row[:, None] * D + tl.arange(0, D)[None, :]
    tl.store(out_ptr + at, out * (1 / total)[:, None], real[:, None])
    tl.store(weights_ptr + row, top + tl.log2(total), real)


@triton.jit
def merge_splits(
    parts_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    out_ptr: tl.tensor,
    SPLITS: tl.constexpr,
    D: tl.constexpr,
) -> None:
    """A program merges one (token, head)."""
    row = tl.program_id(0).to(tl.int64)
    split, channel = row * SPLITS + tl.arange(0, SPLITS), tl.arange(0, D)
    log_weight = tl.load(weights_ptr + split)
    weight = tl.exp2(log_weight - tl.max(log_weight, 0))
    parts = tl.load(parts_ptr + split[:, None] * D + channel[None, :])
    tl.store(out_ptr + row * D + channel, tl.sum(parts * weight[:, None], 0) / tl.sum(weight, 0))


def splits_for(programs: int, per_core: int, most: int) -> int:
    """How many ways to split each program's keys, so that a core gets up to `per_core` programs.

    It is a power of two, and at most `most`.
    """
    return previous_power_of_2(min(per_core * devices.required_gpu().cores // programs, most))


def split_results(q: jax.Array, splits: int) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
    """The shapes of what `merge` takes, for queries [T, heads, D]."""
    shape, dtype = (*q.shape[:2], splits), q.dtype if splits == 1 else jnp.float32
    outputs = jax.ShapeDtypeStruct((*shape, q.shape[2]), dtype)
    return outputs, jax.ShapeDtypeStruct(shape, jnp.float32)


def merge(results: tuple[jax.Array, jax.Array], like: jax.Array) -> jax.Array:
    """Joins attention over disjoint keys: parts [T, heads, S, D], log2 sums [T, heads, S]."""
    parts, log_weights = results
    tokens, heads, splits, width = parts.shape
    if splits == 1:
        return parts.reshape(like.shape)
    return triton_launch.call(
        merge_splits,
        (tokens * heads,),
        parts,
        log_weights,
        out=jax.ShapeDtypeStruct(like.shape, like.dtype),
        SPLITS=splits,
        D=width,
        num_warps=1 if splits <= 8 else 4,
    )
