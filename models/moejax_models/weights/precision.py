"""Decides the dtype or quantized format in which each weight is kept in memory."""

import dataclasses
import fnmatch
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from moejax_kernels import QuantizedArray, dequantize, quantize
from moejax_kernels.errors import ArgumentError, check_choice
from moejax_kernels.quantization.folding import fold_scales
from moejax_kernels.quantization.formats import Weight, format_of, fp8_inputs
from moejax_kernels.quantization.rounding import QUANTIZE_FORMATS, activation_group
from moejax_models.weights.specs import WeightSpec

_FLOAT32 = "float32 router", "selection bias", "sinks", "decay", "cache scales"
_DTYPES = dict.fromkeys(_FLOAT32, "float32") | {"token map": "int32"}


def matches(pattern: str, name: str) -> bool:
    """Whether a wildcard pattern matches a run of the name's whole dot-separated parts."""
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


def activation_scale_group(weight: Weight, activations: str) -> int | None:
    """How many of a weight's inputs share a dynamic FP8 scale: 0 for all, None if there is none."""
    if isinstance(weight, QuantizedArray) and fp8_inputs([weight], activations)[0]:
        return activation_group(weight)
    return None


@dataclasses.dataclass(frozen=True)
class Precision:
    """Matrices stay quantized or are quantized, unless excluded. All other weights are `dtype`."""

    dtype: str = "bfloat16"
    quantize: str | None = None
    exclude: tuple[str, ...] = ()
    fold_scales: bool = False

    def __post_init__(self) -> None:
        check_choice("dtype", self.dtype, ("bfloat16", "float32"))
        if self.quantize is not None:
            check_choice("quantize", self.quantize, QUANTIZE_FORMATS)
        for pattern in self.exclude:
            if not isinstance(pattern, str):
                raise ArgumentError(f"exclude takes strings; got {pattern!r}")

    def check_patterns(self, specs: Sequence[WeightSpec]) -> None:
        """Raises if an `exclude` pattern matches none of the model's weights."""
        for pattern in self.exclude:
            if not any(matches(pattern, spec.name) for spec in specs):
                names = [spec.name for spec in specs if spec.role == "matrix"]
                raise ArgumentError(
                    f"the exclude pattern {pattern!r} matches nothing; "
                    f"this model has names such as {names[0]} and {names[-1]}"
                )

    def form(self, spec: WeightSpec) -> "WeightForm":
        dtype = _DTYPES.get(spec.role, self.dtype)
        if spec.role != "matrix" or any(matches(p, spec.name) for p in self.exclude):
            return WeightForm(dtype, dequantize=True)
        return WeightForm(dtype, self.quantize, fold=self.fold_scales)

    def convert(self, spec: WeightSpec, weight: Weight) -> Weight:
        """Converts a weight to the dtype or format in which the model keeps it."""
        return self.form(spec).convert(weight)

    def abstract(self, spec: WeightSpec, stored: Weight | None = None) -> Weight:
        """The abstract result of `convert`. `stored` is the abstract weight, if it is quantized."""
        source = jax.ShapeDtypeStruct(spec.shape, jnp.float32) if stored is None else stored
        return self.form(spec).abstract(source)


@dataclasses.dataclass(frozen=True)
class WeightForm:
    """The conversion that one weight goes through while it is loaded."""

    dtype: str
    quantize: str | None = None
    dequantize: bool = False
    fold: bool = False

    def convert(self, weight: Weight) -> Weight:
        if not isinstance(weight, QuantizedArray):
            weight = quantize(weight, self.quantize) if self.quantize else weight.astype(self.dtype)
        elif self.dequantize:
            weight = _dequantize(weight, self.dtype)
        return fold_scales(weight) if self.fold and format_of(weight) == "mxfp8" else weight

    def abstract(self, weight: Weight | jax.ShapeDtypeStruct) -> Weight:
        """What `convert` makes of an abstract weight."""
        return _abstract(self, weight)


@functools.partial(jax.jit, static_argnames="dtype")
def _dequantize(weight: QuantizedArray, dtype: str) -> jax.Array:
    return dequantize(weight).astype(dtype)


@functools.cache
def _abstract(form: WeightForm, source: Weight | jax.ShapeDtypeStruct) -> Weight:
    return jax.eval_shape(form.convert, source)
