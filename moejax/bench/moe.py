"""Times the whole expert layer: tokens and router logits in, the weighted sum out."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from moejax import memory
from moejax.bench import Row
from moejax.bench.timing import time_us
from moejax_kernels import Routing, experts, moe, route
from moejax_kernels.errors import check_choice, check_integer
from moejax_kernels.rounding import TARGETS
from moejax_models.precision import Precision
from moejax_models.seeded import random_weight
from moejax_models.weights import WeightSpec, size_in_bytes

SHAPES = {  # Experts, top-k, hidden size, expert width.
    "qwen3-30b": (128, 8, 2048, 768),
    "mistral-large-3-tp8": (128, 4, 7168, 512),
    "minimax-m3": (128, 4, 6144, 3072),
    "deepseek-v3": (256, 8, 7168, 2048),
}
TOKENS = (1, 16, 64, 512, 8192)


def run(shapes: Sequence[str], tokens: Sequence[int], format: str, backend: str) -> Iterator[Row]:
    """A row for each shape and number of tokens, with uniform random routing."""
    check_choice("format", format, ("bfloat16", *TARGETS))
    for shape in shapes:
        check_choice("shape", shape, tuple(SHAPES))
    for count in tokens:
        check_integer("tokens", count, 1)
    precision = Precision(quantize=None if format == "bfloat16" else format)
    for shape in shapes:
        with memory.out_of_memory_named():
            matrices = make_experts(shape, precision)
            for count in tokens:
                case = {"op": "moe", "shape": shape, "tokens": count, "format": format}
                yield case | measure(matrices, SHAPES[shape][1], count, backend)
            del matrices


def make_experts(shape: str, precision: Precision) -> list[Any]:
    """Random gate, up and down matrices."""
    count, _, hidden, width = SHAPES[shape]
    sizes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    specs = [WeightSpec(name, (count, *size), "matrix") for name, size in sizes.items()]
    memory.check_fits([precision.abstract(spec) for spec in specs], 0)
    return [random_weight(spec, precision, seed=0) for spec in specs]


def measure(matrices: list[Any], top_k: int, tokens: int, backend: str) -> Row:
    """The time of one case, and the work in it."""
    count, width, hidden = matrices[0].shape
    rng = np.random.default_rng(0)
    # Few tokens touch few experts, so it takes more routings to flush L2.
    logits = rng.standard_normal((32 if tokens < 16 else 4, tokens, count), np.float32)
    x = rng.standard_normal((tokens, hidden), np.float32).astype(jnp.bfloat16)
    inputs = jax.device_put([(x, one) for one in logits])
    us = time_us(functools.partial(_layer, top_k=top_k, backend=backend), matrices, inputs)
    touched = np.mean([len(np.unique(np.argsort(-one)[:, :top_k])) for one in logits])
    return {
        "backend": moe.choose(tokens * top_k, x.dtype, matrices, "auto", backend).backend,
        "device": memory.device_name(),
        "us": round(us, 1),
        "weight_mb": round(size_in_bytes(matrices) * touched / count / 1e6),
        "gflop": round(6 * tokens * top_k * hidden * width / 1e9, 1),
    }


def _layer(matrices: list[Any], inputs: Any, top_k: int, backend: str) -> jax.Array:
    x, logits = inputs
    ids, weights = route(logits, Routing(top_k=top_k), backend=backend)
    return experts(x, ids, weights, *matrices, backend=backend)
