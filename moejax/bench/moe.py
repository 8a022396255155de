"""Times the whole expert layer: tokens and router logits in, the weighted sum out."""

from collections.abc import Iterator, Sequence

from moejax.bench import Row
from moejax.bench.workloads import Workload, make_weights, numerics_for
from moejax.loading.options import LoadOptions
from moejax.utils import memory
from moejax.utils.arguments import check_positive
from moejax_kernels.errors import check_choice
from moejax_kernels.gemm.plans import GemmProblem

SHAPES = {  # (Experts, their width, hidden size), and top-k. The peers are timed on the first four.
    "qwen3-30b": ((128, 768, 2048), 8),
    "mistral-large-3-tp8": ((128, 512, 7168), 4),
    "minimax-m3": ((128, 3072, 6144), 4),
    "deepseek-v3": ((256, 2048, 7168), 8),
    "mistral-large-3-ep8": ((16, 4096, 7168), 4),
    "gpt-oss-120b": ((128, 2880, 2880), 4),
    "qwen3-235b": ((128, 1536, 4096), 8),
    "kimi-k2": ((384, 2048, 7168), 8),
    "mixtral-8x7b": ((8, 14336, 4096), 2),
}
TOKENS = (1, 16, 64, 512, 8192)


def run(
    shapes: Sequence[str], tokens: Sequence[int], format: str, routing: str, backend: str,
    options: LoadOptions,
) -> Iterator[Row]:  # fmt: skip
    """A row for each shape and number of tokens."""
    numerics, tuning = numerics_for(format, options), options.kernels.tuning
    check_choice("routing", routing, ("uniform", "skewed"))
    for name in shapes:
        check_choice("shape", name, tuple(SHAPES))
    check_positive(tokens=tokens)
    for name in shapes:
        with memory.out_of_memory_named():
            weights = make_weights(SHAPES[name][0], numerics)
            for count in tokens:
                problem = GemmProblem(*SHAPES[name], numerics, count)
                row = {"op": "moe", "shape": name, "tokens": count, "routing": routing}
                row |= {"format": format, "fold_scales": numerics.format != format}
                yield row | Workload.make(problem, weights, routing).measure(backend, tuning)
            del weights
