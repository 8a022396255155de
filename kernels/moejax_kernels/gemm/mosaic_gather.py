"""Gathers rows from global into shared memory, which Hopper's bulk copies cannot do.

Each thread of the warpgroup copies 16 bytes of eight rows, with `cp.async`.
"""

from typing import Any

import jax
from jax._src.pallas.mosaic_gpu import core, lowering  # Inline assembly cannot take a barrier.
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Primitive
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from moejax_kernels.mosaic_parts import Ref, inline_ptx, swizzle

# The operands are the source at its column, the bytes in its row, the rows' numbers, how many of
# them to copy, and the target. Piece p of a row r goes to place p ^ (r % 8) in its line.
_COPY = """{
.reg .b32 piece, first, line, place, row<8>; .reg .b64 at, source; .reg .pred wanted;
mov.u32 first, %tid.x; and.b32 piece, first, 7; and.b32 first, first, 120;
mad.wide.u32 at, first, 4, $2;
ld.global.nc.v4.b32 {row0, row1, row2, row3}, [at];
ld.global.nc.v4.b32 {row4, row5, row6, row7}, [at + 16];
mad.wide.u32 source, piece, 16, $0; mad.lo.u32 line, first, 128, $4;
mad.lo.u32 line, piece, 16, line; sub.s32 first, $3, first;
ROWS
}""".replace(
    "ROWS",
    "\n".join(
        f"mad.wide.u32 at, row{n}, $1, source; xor.b32 place, line, {16 * n};"
        f"setp.gt.s32 wanted, first, {n};"
        f"@wanted cp.async.cg.shared.global.L2::256B [place + {128 * n}], [at], 16;"
        for n in range(8)
    ),
)
_ARRIVE = "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];"


def gather_rows(
    source: Ref, column: jax.Array, rows: Ref, count: jax.Array, slots: Ref, barriers: Ref,
    slot: jax.Array,
) -> None:  # fmt: skip
    """Copies 128 bytes, from `column` on, of the first `count` of `source[rows]`.

    `rows` is int32 [128] in global memory. The copies go to `slots[slot]`, which is swizzled
    [128, 128 bytes], and count as one arrival at `barriers[slot]`.
    """
    size, scalar = source.dtype.itemsize, plgpu.Layout.WG_SPLAT(())
    types = plgpu.RefType(), plgpu.RefType(), plgpu.RefType(swizzle(source.dtype)), scalar, scalar

    @plgpu.inline_mgpu(arg_types=types)
    def copy(_: Any, source: Any, rows: Any, target: Any, offset: Any, count: Any) -> None:
        narrow, wide = ir.IntegerType.get_signless(32), ir.IntegerType.get_signless(64)
        byte, pointer = ir.IntegerType.get_signless(8), mgpu.utils.memref_ptr
        start = mgpu.utils.getelementptr(pointer(source), [offset.registers.item()], byte)
        operands = [
            llvm.ptrtoint(wide, start),
            mgpu.c(ir.MemRefType(source.type).shape[1] * size, narrow),
            llvm.ptrtoint(wide, pointer(rows)),
            count.registers.item(),
            llvm.ptrtoint(narrow, pointer(target)),
        ]
        inline_ptx(_COPY, "l,r,l,r,r", operands)

    copy(source, rows, slots.at[slot], column * size, count)
    _arrive_when_copied.bind(barriers, slot)


_arrive_when_copied = Primitive("arrive_when_copied")
_arrive_when_copied.multiple_results = True
_arrive_when_copied.def_effectful_abstract_eval(lambda *_: ((), {core._memory_effect}))


@lowering.register_lowering_rule(_arrive_when_copied, mgpu.LoweringSemantics.Warpgroup)
def _lower_arrival(_: Any, barriers: Any, slot: Any) -> tuple[()]:
    address = llvm.ptrtoint(ir.IntegerType.get_signless(32), barriers[slot].get_ptr())
    inline_ptx(_ARRIVE, "r", [address])
    return ()
