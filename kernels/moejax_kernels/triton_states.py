"""`states.Spans` for Triton kernels."""

import triton
import triton.language as tl


@triton.jit
def find_span(
    sequence: tl.tensor, starts_ptr: tl.tensor, lengths_ptr: tl.tensor, T: tl.constexpr,
    B: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """A sequence's first row, and its `begin`, `end` and `resumes`. The padding is sequence B."""
    first = tl.load(starts_ptr + sequence)
    end = tl.load(starts_ptr + sequence + 1, sequence < B, T)
    length = tl.load(lengths_ptr + sequence, sequence < B, 0)
    return first, tl.maximum(first, end - length), end, length > end - first
