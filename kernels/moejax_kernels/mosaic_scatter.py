"""Stores the rows of an accumulator wherever they belong, which Pallas itself cannot do."""

from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from moejax_kernels.mosaic_parts import Ref, inline_ptx


def scatter_rows(
    target: Ref, rows: jax.Array, values: jax.Array, interleaved: bool = False
) -> None:
    """`target.reshape(-1, N)[rows] = values` in global memory, skipping negative `rows` [64].

    `values` is bfloat16 [64, N] with N a multiple of 32, or float32 [64]. It is faster to write
    the columns `interleaved`: each 32 are then seen as [4, 4, 2], with the first two axes swapped.
    """
    per_row = plgpu.Layout.WGMMA.reduce(1)
    layout, store = plgpu.Layout.WGMMA, _store_interleaved if interleaved else _store_matrix
    if values.ndim == 1:
        layout, store = per_row, _store_vector
    plgpu.inline_mgpu(arg_types=(plgpu.RefType(), per_row, layout))(store)(target, rows, values)


def _store_vector(_: Any, target: Any, rows: Any, values: Any) -> None:
    for row, word in zip(_words(rows), _words(values), strict=True):
        _store(row, _address(target, row, 4, _int(0)), 0, [word])


def _store_interleaved(_: Any, target: Any, rows: Any, values: Any) -> None:
    """A thread holds two neighbouring columns of every eight, in each of two rows."""
    offset = arith.muli(arith.andi(mgpu.thread_idx(), _int(3)), _int(16))
    for half, row in enumerate(_words(rows)):
        start = _address(target, row, 2 * values.shape[1], offset)
        for n, words in enumerate(_words(values).reshape(-1, 4, 2)[:, :, half]):
            _store(row, start, 64 * n, list(words))


def _store_matrix(_: Any, target: Any, rows: Any, values: Any) -> None:
    """Threads swap pairs with their neighbours, so that four write a whole 32-byte sector."""
    lane = arith.andi(mgpu.thread_idx(), _int(3))
    odd = arith.trunci(ir.IntegerType.get_signless(1), lane)
    offset = arith.addi(arith.muli(lane, _int(4)), arith.select(odd, _int(12), _int(0)))
    for half, row in enumerate(_words(rows)):
        start = _address(target, row, 2 * values.shape[1], offset)
        for n, (left, right) in enumerate(_words(values).reshape(-1, 2, 2)[:, :, half]):
            got = mgpu.utils.shfl_bfly(arith.select(odd, left, right), 1)
            _store(
                row, start, 32 * n, [arith.select(odd, got, left), arith.select(odd, right, got)]
            )


def _int(value: int) -> Any:
    return mgpu.c(value, ir.IntegerType.get_signless(32))


def _words(array: Any) -> np.ndarray:
    """A thread's registers of `array`, each as one 32-bit integer."""
    return np.array([mgpu.utils.bitcast(one, _int(0).type) for one in array.registers.flat])


def _address(target: Any, row: Any, row_bytes: int, offset: Any) -> Any:
    wide = ir.IntegerType.get_signless(64)
    base = llvm.ptrtoint(wide, mgpu.utils.memref_ptr(target))
    start = arith.addi(base, arith.muli(arith.extsi(wide, row), mgpu.c(row_bytes, wide)))
    return arith.addi(start, arith.extsi(wide, offset))


def _store(row: Any, address: Any, offset: int, words: list[Any]) -> None:
    """Writes one, two or four words, unless `row` is negative."""
    vector = f".v{len(words)}" if len(words) > 1 else ""
    sources = ", ".join(f"${2 + n}" for n in range(len(words)))
    store = f"st.global.L1::no_allocate{vector}.b32 [$1 + {offset}], {{{sources}}}"
    guarded = f"{{ .reg .pred p; setp.ge.s32 p, $0, 0; @p {store}; }}"
    inline_ptx(guarded, "r,l" + ",r" * len(words), [row, address, *words])
