"""The short causal convolution and SiLU that come before the delta rule."""

from collections.abc import Sequence

import jax

from moejax_kernels import dispatch
from moejax_kernels.errors import ArgumentError
from moejax_kernels.ops.linear import ColumnSlice
from moejax_kernels.paging import RaggedBatch
from moejax_kernels.states import check_slots

MAX_PARTS = 3  # Queries, keys and values.
Arrays = tuple[jax.Array, ...]


def causal_conv(
    inputs: Sequence[jax.Array | ColumnSlice], weights: Sequence[jax.Array],
    recent: Sequence[jax.Array], batch: RaggedBatch, *, backend: str = "auto",
) -> tuple[Arrays, Arrays]:  # fmt: skip
    """Convolves each channel with its own filter along each sequence, and applies SiLU.

    Args:
        inputs: up to three arrays [T, channels], which share one launch.
        weights: for each, the filters [channels, width], whose last tap is for the token itself.
        recent: for each, the inputs before the new ones [slots, width - 1, channels], oldest first.
        batch: entry b continues from slot b, or from zeros if it starts at position 0.
        backend: "auto", "triton" or "xla".

    Returns:
        The outputs [T, channels], with zeros in padding rows; and `recent` after these tokens,
        which is updated in place if it is donated.
    """
    parts = [x if isinstance(x, ColumnSlice) else ColumnSlice(x, 0, x.shape[-1]) for x in inputs]
    if not 1 <= len(parts) == len(weights) == len(recent) <= MAX_PARTS:
        raise ArgumentError(
            f"causal_conv takes 1 to {MAX_PARTS} inputs, and as many weights and recent inputs; "
            f"got {len(parts)}, {len(weights)} and {len(recent)}"
        )
    tokens, dtype, width = len(parts[0].array), parts[0].array.dtype, weights[0].shape[-1]
    for x, weight, before in zip(parts, weights, recent, strict=True):
        got = x.array.shape[:-1], weight.shape, before.shape[1:], x.array.dtype, before.dtype
        if width < 2 or got != ((tokens,), (x.size, width), (width - 1, x.size), dtype, dtype):
            raise ArgumentError(
                "causal_conv takes inputs [T, channels], weights [channels, width] of a width of 2 "
                "or more, and recent inputs [slots, width - 1, channels] in the inputs' dtype; got "
                f"{x.array.dtype} {x.array.shape}, {weight.shape} and {before.dtype} {before.shape}"
            )
        check_slots(batch, len(before))
    outputs = tuple(jax.ShapeDtypeStruct((tokens, x.size), dtype) for x in parts)
    choice = dispatch.choose("convolution", backend)
    run = dispatch.kernel(choice, __name__, "convolve", (outputs, tuple(recent)))
    return run(tuple(parts), tuple(weights), tuple(recent), batch)
