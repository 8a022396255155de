"""Times a linear product beside XLA's in bfloat16."""

from collections.abc import Iterator, Sequence

from moejax import memory
from moejax.bench import Row
from moejax.bench.products import Product, numerics_for
from moejax_kernels import TuningTable
from moejax_kernels.errors import check_integer
from moejax_kernels.gemm import Numerics
from moejax_kernels.gemm.plans import Case

TOKENS = (1, 16, 17, 32, 64, 127, 8192)


def run(
    outputs: int,
    inputs: int,
    tokens: Sequence[int],
    *,
    format: str,
    activations: str,
    fold_scales: bool,
    backend: str,
    tuning: TuningTable | None,
) -> Iterator[Row]:
    """A row for each number of tokens."""
    numerics = numerics_for(format, activations, fold_scales)
    for name, value in (("outputs", outputs), ("inputs", inputs), *(("tokens", n) for n in tokens)):
        check_integer(name, value, 1)
    for count in tokens:
        case = Case((outputs, inputs), 1, numerics, count)
        with memory.out_of_memory_named():
            timed = Product.make(case).measure(backend, tuning)
            plain = Product.make(case._replace(numerics=Numerics("bfloat16", None)))
            row = {
                "op": "linear",
                "shape": f"{outputs}x{inputs}",
                "tokens": count,
                "format": format,
                "fold_scales": fold_scales,
            }
            yield row | timed | {"xla_bfloat16_us": round(plain.time_us("xla", None), 1)}
