"""Mosaic's interpreter, with plain stand-ins for what it cannot run. The GPU tests run those."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import state
from jax._src.pallas.mosaic_gpu import primitives
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
from jax._src.pallas.mosaic_gpu.interpret.jaxpr_interpret import JaxprInterpreter
from jax.experimental import io_callback
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Primitive

from moejax_kernels import mosaic_gather, mosaic_queue, mosaic_scatter


def scatter_rows(target, rows, values, interleaved=False):
    if interleaved:
        values = values.reshape(-1, 4, 4, 2).swapaxes(1, 2).reshape(values.shape)
    _scatter.bind(target, rows, values.reshape(len(rows), -1))


def _write_rows(key, rows, values):
    """Writes straight to the interpreter's memory, since its search for races is quadratic."""
    buffer = gpu_callbacks._get_shared_memory().mem[gpu_callbacks.HostAllocationKey.from_array(key)]
    target, rows = buffer.content.reshape(-1, values.shape[1]), np.asarray(rows)
    rows, values = rows[rows >= 0], np.asarray(values)[rows >= 0]
    is_blank = np.isnan(target[rows]) | (target[rows] == 0)
    assert (is_blank | (target[rows] == values)).all(), "a row has two writers"
    target[rows] = values


def _interpret(self, eqn, arguments, real=JaxprInterpreter._interpret_arithmetic_primitive):
    if eqn.primitive is not _scatter:
        return real(self, eqn, arguments)
    io_callback(_write_rows, None, *arguments())
    return []


_scatter = Primitive("scatter_rows")
_scatter.multiple_results = True
_scatter.def_effectful_abstract_eval(lambda *_: ((), {state.WriteEffect(0)}))


def gather_rows(source, column, rows, count, slots, barriers, slot):
    is_wanted = jnp.arange(rows.shape[0]) < count
    columns = source[:, pl.ds(column, slots.shape[2])]
    slots[slot] = jnp.where(is_wanted[:, None], columns[rows[...]], jnp.nan)
    plgpu.commit_smem()
    plgpu.barrier_arrive(barriers.at[slot])


def gather_whole_rows(source, rows, slots, barriers, slot):
    slots[slot] = jnp.where(rows[...][:, None] >= 0, source[...][rows[...]], 0)
    plgpu.commit_smem()
    plgpu.barrier_arrive(barriers.at[slot])


@contextlib.contextmanager
def running(cores):
    """It takes no operand and no first value from registers, so those sums are kept beside it."""
    beside = {}

    def store(accumulator, value):
        beside[id(accumulator)] = accumulator, value  # Holding it keeps its id unique.

    def stored(accumulator):
        return beside.get(id(accumulator), (None, 0))[1]

    def wgmma(accumulator, a, b, real=plgpu.wgmma):
        if not isinstance(a, jax.Array):
            return real(accumulator, a, b)
        product = jnp.matmul(a.astype(jnp.float32), b[...].astype(jnp.float32))
        plgpu.commit_smem()  # The real read is ordered with later copies, as this makes ours.
        store(accumulator, stored(accumulator) + product)

    def load(accumulator, wait_n=0, real=primitives.wgmma_accumulator_load):
        return real(accumulator, wait_n=wait_n) + stored(accumulator)

    def draw_ticket(drawn, tickets, turn):  # It has no atomics, so the blocks take turns.
        tickets[turn % len(tickets)] = turn * cores + jax.lax.axis_index("core")

    with (
        mock.patch.object(JaxprInterpreter, "_interpret_arithmetic_primitive", _interpret),
        mock.patch.object(mosaic_queue, "draw_ticket", draw_ticket),
        mock.patch.object(mosaic_scatter, "scatter_rows", scatter_rows),
        mock.patch.object(mosaic_gather, "gather_rows", gather_rows),
        mock.patch.object(mosaic_gather, "gather_whole_rows", gather_whole_rows),
        mock.patch.multiple(primitives, wgmma_accumulator_store=store, wgmma_accumulator_load=load),
        mock.patch.multiple(plgpu, wgmma=wgmma, wgmma_accumulator_load=load),
        plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)),
    ):
        yield
