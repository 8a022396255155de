"""Times a linear layer, beside XLA's matmul in bfloat16."""

from collections.abc import Iterator, Sequence

from moejax.bench import Row
from moejax.bench.workloads import Workload, make_weights, numerics_for
from moejax.loading.options import LoadOptions
from moejax.utils import memory
from moejax.utils.arguments import check_positive
from moejax_kernels.gemm import Numerics
from moejax_kernels.gemm.plans import GemmProblem

TOKENS = (1, 16, 17, 32, 64, 127, 8192)


def run(
    shape: tuple[int, int], tokens: Sequence[int], format: str, backend: str, options: LoadOptions
) -> Iterator[Row]:
    """A row for each number of tokens."""
    numerics, (outputs, inputs) = numerics_for(format, options), shape
    check_positive(outputs=outputs, inputs=inputs, tokens=tokens)
    plain, tuning = Numerics("bfloat16", None), options.kernels.tuning
    with memory.out_of_memory_named():
        weights, plain_weights = make_weights(shape, numerics), make_weights(shape, plain)
        for count in tokens:
            row = {"op": "linear", "shape": f"{outputs}x{inputs}", "tokens": count}
            row |= {"format": format, "fold_scales": numerics.format != format}
            ours, xla = (GemmProblem(shape, 1, kind, count) for kind in (numerics, plain))
            row |= Workload.make(ours, weights).measure(backend, tuning)
            us = Workload.make(xla, plain_weights).time_us("xla", None)
            yield row | {"xla_bfloat16_us": round(us, 1)}
