"""A linear layer or a whole expert layer on seeded weights, for the benchmarks and the tuner."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from moejax.bench import Row
from moejax.bench.timing import Rounds, time_us
from moejax.loading.folding import planned_weight
from moejax.loading.memory_plan import check_fits
from moejax.loading.options import LoadOptions
from moejax.loading.plan import precision_for
from moejax.utils.memory import device_name
from moejax_kernels import QuantizedArray, Routing, TuningTable, experts, linear, route
from moejax_kernels.errors import check_choice
from moejax_kernels.gemm import Numerics, numerics_for_weight
from moejax_kernels.gemm.planning import plan_gemm
from moejax_kernels.gemm.plans import GemmProblem
from moejax_kernels.quantization.formats import Weight, abstract_quantized, fp8_inputs
from moejax_kernels.quantization.minifloats import from_exponent
from moejax_kernels.quantization.rounding import QUANTIZE_FORMATS
from moejax_models.weights.precision import Precision
from moejax_models.weights.random_init import random_weight
from moejax_models.weights.specs import WeightSpec, size_in_bytes

FORMATS = ("bfloat16", *QUANTIZE_FORMATS, "fp8-channel", "int4")
_COLD_BYTES, _MAX_COPIES = 200e6, 128  # Weights are rotated until they are four times L2.
# For a result that is computed once, on which XLA need not spend minutes of tuning.
_UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def weight_specs(shape: tuple[int, ...]) -> list[WeightSpec]:
    """A linear weight [N, K], or the gate [E, I, H], up and down of experts."""
    if len(shape) == 2:
        return [WeightSpec("linear", shape, "matrix")]
    shapes = {"gate": shape, "up": shape, "down": (shape[0], shape[2], shape[1])}
    return [WeightSpec(name, one, "matrix") for name, one in shapes.items()]


def numerics_for(format: str, options: LoadOptions) -> Numerics:
    check_choice("format", format, FORMATS)
    abstract = None if format == "bfloat16" else abstract_quantized((128, 128), format)
    precision = precision_for(dataclasses.replace(options, quantize=_generated_as(format)), set())
    weight = planned_weight(precision.abstract(weight_specs((128, 128))[0], abstract), options)
    return numerics_for_weight(weight, *fp8_inputs([weight], options.activations))


def make_weights(shape: tuple[int, ...], numerics: Numerics) -> list[Weight]:
    """Seeded weights that have these numerics when their inputs are rounded, or are not."""
    specs, precision = weight_specs(shape), Precision(quantize=_generated_as(numerics.format))
    check_fits([precision.abstract(spec) for spec in specs], 0)

    def generate(spec: WeightSpec) -> Weight:
        weight = random_weight(spec, precision, seed=0)
        if not isinstance(weight, QuantizedArray):
            return weight
        fixed = jnp.full((*spec.shape[:-2], 1, 1), 2.0**-5, jnp.float32)
        want = abstract_quantized(spec.shape, numerics.format).scales
        scales = from_exponent(weight.scales) * 0.6 if numerics.format == "int4" else weight.scales
        return dataclasses.replace(
            weight,
            format=numerics.format,
            scales=jnp.broadcast_to(scales.astype(want.dtype), want.shape),
            input_scale=fixed if numerics.scaling == "fixed" else None,
            power_of_two=numerics.scaling == "power",
        )

    return list(map(generate, specs))


def _generated_as(format: str) -> str | None:
    """What stands in for the formats that `quantize` does not make.

    fp8-channel repeats a matrix's scale for each output. int4 reads MXFP4's codes as integers, with
    scales that keep the weights about as large.
    """
    return {"bfloat16": None, "fp8-channel": "fp8-tensor", "int4": "mxfp4"}.get(format, format)


def router_logits(shape: tuple[int, int, int], top_k: int, routing: str) -> np.ndarray:
    """Logits [routings, T, E]. If "skewed", a tenth of the experts get half of the choices."""
    rng, count = np.random.default_rng(0), shape[2]
    logits = rng.standard_normal(shape, np.float32)
    if routing == "uniform":
        return logits
    hot, sample = np.arange(count) < max(round(count / 10), 1), rng.standard_normal((2048, count))
    low, high = 0.0, 8.0
    for _ in range(12):
        bias = (low + high) / 2
        fraction = hot[np.argsort(-(sample + bias * hot))[:, :top_k]].mean()
        low, high = (bias, high) if fraction < 0.5 else (low, bias)
    # Each routing has other hot experts, or their weights would stay in L2.
    return logits + np.stack([rng.permutation(bias * hot) for _ in logits])[:, None].astype("f")


@dataclasses.dataclass(frozen=True)
class Workload:
    """A problem's weights, and inputs to rotate over: router logits or copies of the weight."""

    problem: GemmProblem
    weights: Sequence[Weight]
    x: jax.Array
    rotation: Sequence[Any]

    @classmethod
    def make(
        cls, problem: GemmProblem, weights: Sequence[Weight] | None = None, routing: str = "uniform"
    ) -> "Workload":
        weights = weights or make_weights(problem.shape, problem.numerics)
        x = np.random.default_rng(1).standard_normal((problem.tokens, problem.shape[-1]), "f")
        if problem.is_linear:
            copies = min(int(_COLD_BYTES / size_in_bytes(weights)) + 1, _MAX_COPIES)
            copies = 1 if jax.default_backend() == "cpu" else copies
            rotation = [jax.tree.map(jnp.copy, weights[0]) for _ in range(copies)]
        else:  # Few tokens touch few experts, so it takes more routings to flush L2.
            shape = (32 if problem.tokens < 16 else 4, problem.tokens, problem.shape[0])
            rotation = jax.device_put(list(router_logits(shape, problem.top_k, routing)))
        return cls(problem, weights, jnp.asarray(x.astype(jnp.bfloat16)), rotation)

    @property
    def activations(self) -> str:
        return "fp8" if self.problem.numerics.scaling else "unquantized"

    def expected(self) -> jax.Array:
        """The first input's result [T, N] on xla."""
        run = functools.partial(self._run, backend="xla", tuning=None, routing="auto")
        return jax.jit(run, compiler_options=_UNTUNED)((self.weights, self.x), self.rotation[0])

    def time_us(self, backend: str, tuning: TuningTable | None) -> float:
        run = functools.partial(self._run, backend=backend, tuning=tuning, routing=backend)
        return time_us(run, (self.weights, self.x), self.rotation)

    def rounds(self, tuning: TuningTable, calls: int) -> Rounds:
        """A loop of at least `calls` calls, which starts with the first input."""
        run = functools.partial(self._run, backend="auto", tuning=tuning, routing="auto")
        return Rounds(
            run, (self.weights, self.x), [*self.rotation] * -(-calls // len(self.rotation))
        )

    def measure(self, backend: str, tuning: TuningTable | None) -> Row:
        """A benchmark's row: the time of one call, and the bytes and FLOPs that it needs."""
        problem, fraction = self.problem, 1.0
        if not problem.is_linear:
            chosen = [np.argsort(-np.asarray(one))[:, : problem.top_k] for one in self.rotation]
            fraction = sum(len(np.unique(ids)) for ids in chosen) / len(chosen) / problem.shape[0]
        arguments = problem.tokens, problem.top_k, self.x.dtype, self.activations, backend, tuning
        choice, _ = plan_gemm(self.weights, *arguments)
        gemms = problem.tokens * problem.top_k * len(self.weights)
        return {
            "activations": self.activations,
            "backend": choice.backend,
            "device": device_name(),
            "us": round(self.time_us(backend, tuning), 1),
            "weight_mb": round(size_in_bytes(self.weights) * fraction / 1e6),
            "gflop": round(2 * gemms * problem.shape[-2] * problem.shape[-1] / 1e9, 1),
        }

    def _run(self, shared: Any, one: Any, routing: str, **options: Any) -> jax.Array:
        weights, x = shared
        if self.problem.is_linear:
            return linear(x, one, activations=self.activations, **options)
        chosen = route(one, Routing(top_k=self.problem.top_k), backend=routing)
        return experts(x, *chosen, *weights, activations=self.activations, **options)
