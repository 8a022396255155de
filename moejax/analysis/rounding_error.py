"""How far apart rounding alone puts two variants of a model."""

import math
from typing import NamedTuple

from moejax_kernels.quantization.formats import (
    FORMATS,
    QuantizedArray,
    Weight,
    format_of,
    fp8_inputs,
)
from moejax_models import sizes
from moejax_models.decoder import Decoder

# Each constant is the typical relative error that its cause gives to one layer's output.
_ARITHMETIC = {"float32": 2e-5, "bfloat16": 0.008}
_WEIGHTS = {8: 0.045, 4: 0.17}  # By bits.
_FP8_INPUTS = 0.045
_FP8_CACHE = 0.05
_SAME_RULE = 0.4  # The fraction of those two that is left if both variants round alike.
_STREAM = {"float32": 2e-7, "bfloat16": 0.003}  # Relative to the stream itself.


class RoundingError(NamedTuple):
    """Relative errors: in what each layer adds, in the stream itself, and in one plain matmul."""

    layers: list[float]
    stream: float
    matmul: float


def expected_error(a: Decoder, b: Decoder) -> RoundingError:
    """The errors to expect between two variants of a model, which may be abstract."""
    dtype = "bfloat16" if "bfloat16" in (a.dtype, b.dtype) else "float32"
    cache = (0, 1, _SAME_RULE)[[a.options.kv_cache, b.options.kv_cache].count("fp8")] * _FP8_CACHE

    def matrices(*pair: Weight) -> float:
        rounds = [
            fp8_inputs([w], m.options.activations_for([w]))[0]
            for m, w in zip((a, b), pair, strict=True)
        ]
        formats = list(map(_rounds_as, pair))
        if formats[0] == formats[1]:
            return (0, 1, _SAME_RULE)[sum(rounds)] * _FP8_INPUTS
        weights = (_WEIGHTS[FORMATS[name].bits] for name in formats if name in FORMATS)
        return math.hypot(*weights, *[_FP8_INPUTS] * sum(rounds))

    layers = [
        math.hypot(_ARITHMETIC[dtype], cache, max(map(matrices, *map(sizes.matrices, pair))))
        for pair in zip(a.layers, b.layers, strict=True)
    ]
    return RoundingError(layers, _STREAM[dtype], _ARITHMETIC[dtype])


def _rounds_as(weight: Weight) -> str:
    """A weight's format. Block FP8 whose scales are powers of two rounds as MXFP8 does."""
    is_folded = isinstance(weight, QuantizedArray) and weight.power_of_two
    return "mxfp8" if is_folded and format_of(weight) == "fp8-block" else format_of(weight)
