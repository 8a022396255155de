"""The queue from which the blocks of a persistent Mosaic kernel take their jobs.

One block stays on each multiprocessor. Its producer warpgroup draws job numbers from a counter in
global memory, and posts them to its consumers.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, memref

from moejax_kernels import devices
from moejax_kernels.mosaic_parts import COMPILER_PARAMS, Ref

TICKETS = 8  # More than the jobs by which a block's producer can be ahead of its consumers.


class Queue(NamedTuple):
    """A block's view of the queue.

    Attributes:
        drawn: int32 [1] in global memory, the tickets drawn so far.
        tickets, posted: in shared memory, a ring of this block's tickets, and their barriers.
    """

    drawn: Ref
    tickets: Ref
    posted: Ref

    def each_job(
        self, jobs: jax.Array, work: Callable[[jax.Array, Any], Any], done: Any, draws: bool
    ) -> None:
        """Calls `done = work(job, done)` on this block's share of the numbers below `jobs`.

        `done` counts the steps of the earlier jobs, which says where a ring of slots stands. Every
        warpgroup must call this, and one `draws`.
        """

        def ticket(turn: jax.Array) -> jax.Array:
            at = turn & (TICKETS - 1)
            if draws:
                draw_ticket(self.drawn, self.tickets, turn)
                plgpu.barrier_arrive(self.posted.at[at])
            plgpu.barrier_wait(self.posted.at[at])
            return self.tickets[at]

        def take(state: tuple[Any, ...]) -> tuple[Any, ...]:
            job, turn, done = state
            done = work(job, done)
            return ticket(turn + 1), turn + 1, done

        zero = jnp.int32(0)
        lax.while_loop(lambda state: state[0] < jobs, take, (ticket(zero), zero, done))


def launch(
    body: Callable[[Queue, Any, Any, Any], None], inputs: Any, out: Sequence[Any], shared: Any,
    warpgroups: int,
) -> list[jax.Array]:  # fmt: skip
    """Runs `body(queue, inputs, outputs, shared)` on every multiprocessor, with pytrees of refs.

    `out` lists abstract outputs, or else arrays to write over. `shared` holds the types of the
    shared memory and barriers.
    """
    arrays, structure = jax.tree.flatten(inputs)
    in_place = [jax.new_ref(array) for array in out if isinstance(array, jax.Array)]
    counter = jax.new_ref(jnp.zeros(1, jnp.int32))

    def kernel(*refs: Ref, tickets: Ref, posted: Ref, shared: Any) -> None:
        given, made = jax.tree.unflatten(structure, refs[: len(arrays)]), list(refs[len(arrays) :])
        body(Queue(counter, tickets, posted), given, in_place or made, shared)

    outputs = plgpu.kernel(
        kernel,
        out_type=() if in_place else list(out),
        scratch_types={
            "tickets": plgpu.SMEM((TICKETS,), jnp.int32),
            "posted": plgpu.Barrier(num_barriers=TICKETS),
            "shared": shared,
        },
        grid=(devices.required_gpu().cores,),
        grid_names=("core",),
        num_threads=warpgroups,
        thread_name="warpgroup",
        compiler_params=COMPILER_PARAMS,
    )(*arrays)
    return [jax.freeze(ref) for ref in in_place] or outputs


def draw_ticket(drawn: Ref, tickets: Ref, turn: jax.Array) -> None:
    """Adds 1 to `drawn` and keeps the old value, which Pallas's own atomics do not return."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType()))
    def draw(_: Any, counter: Any, ticket: Any) -> None:
        with mgpu.single_thread(mgpu.utils.ThreadSubset.WARPGROUP):
            old = llvm.atomicrmw(
                llvm.AtomicBinOp.add,
                mgpu.utils.memref_ptr(counter),
                mgpu.c(1, ir.IntegerType.get_signless(32)),
                llvm.AtomicOrdering.monotonic,
                syncscope="device",
            )
            memref.store(old, ticket, [mgpu.c(0, ir.IndexType.get())])

    draw(drawn, tickets.at[pl.ds(turn & (TICKETS - 1), 1)])
