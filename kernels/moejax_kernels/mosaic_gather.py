"""Gathers rows from global into shared memory, which Hopper's bulk copies cannot do.

Each thread of the warpgroup copies 16 bytes of every 128 in a few rows, with `cp.async`.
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


def copy_whole_rows(lines: int) -> str:
    """The PTX that copies 64 rows of `lines` times 128 bytes, four rows to eight threads.

    Its operands are the source, the rows' numbers and the target. The target holds tiles of 8 rows
    by 128 bytes in row-major order, and in each line of a tile piece p of row r is at p ^ (r % 8).
    """
    code = [
        ".reg .b32 piece, first, within, place, tile, size, row<4>; .reg .b64 at, source;",
        ".reg .pred wanted;",
        "mov.u32 first, %tid.x; and.b32 piece, first, 7;",
        "and.b32 first, first, 120; shr.u32 first, first, 1;",
        "mad.wide.u32 at, first, 4, $1; ld.global.nc.v4.b32 {row0, row1, row2, row3}, [at];",
        "mad.wide.u32 source, piece, 16, $0;",
        f"shr.u32 tile, first, 3; mad.lo.u32 tile, tile, {1024 * lines}, $2;",
        "and.b32 first, first, 7;",
    ]
    for n in range(4):
        code += [
            f"setp.ge.s32 wanted, row{n}, 0; selp.b32 size, 16, 0, wanted;",
            f"max.s32 row{n}, row{n}, 0; mad.wide.u32 at, row{n}, {128 * lines}, source;",
            f"add.u32 within, first, {n}; xor.b32 place, piece, within;",
            "mad.lo.u32 place, place, 16, tile; mad.lo.u32 place, within, 128, place;",
            *(
                f"cp.async.cg.shared.global [place + {1024 * line}], [at + {128 * line}], 16, size;"
                for line in range(lines)
            ),
        ]
    return "\n".join(["{", *code, "}"])


def gather_whole_rows(source: Ref, rows: Ref, slots: Ref, barriers: Ref, slot: jax.Array) -> None:
    """Copies `source[rows]`, with zeros where a row's number is negative.

    `rows` is int32 [64] in global memory. The copies go to `slots[slot]`, which is swizzled
    [64, a multiple of 128 bytes], and count as one arrival at `barriers[slot]`.
    """
    assembly = copy_whole_rows(source.shape[1] * source.dtype.itemsize // 128)
    types = plgpu.RefType(), plgpu.RefType(), plgpu.RefType(swizzle(source.dtype))

    @plgpu.inline_mgpu(arg_types=types)
    def copy(_: Any, *refs: Any) -> None:
        widths = map(ir.IntegerType.get_signless, (64, 64, 32))
        pointers = map(mgpu.utils.memref_ptr, refs)
        inline_ptx(assembly, "l,l,r", list(map(llvm.ptrtoint, widths, pointers)))

    copy(source, rows, slots.at[slot])
    _arrive_when_copied.bind(barriers, slot)


_arrive_when_copied = Primitive("arrive_when_copied")
_arrive_when_copied.multiple_results = True
_arrive_when_copied.def_effectful_abstract_eval(lambda *_: ((), {core._memory_effect}))


@lowering.register_lowering_rule(_arrive_when_copied, mgpu.LoweringSemantics.Warpgroup)
def _lower_arrival(_: Any, barriers: Any, slot: Any) -> tuple[()]:
    address = llvm.ptrtoint(ir.IntegerType.get_signless(32), barriers[slot].get_ptr())
    inline_ptx(_ARRIVE, "r", [address])
    return ()
