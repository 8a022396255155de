"""Gathers a weight's tensors, under any convention's names, into an array or a quantized array."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from moejax_checkpoints.checkpoint import PendingWeight
from moejax_checkpoints.huggingface.names import FLOATS, LocatedTensor, TensorFinder, TensorName
from moejax_checkpoints.huggingface.quantization.schemes import Convention, Scheme
from moejax_kernels.errors import CheckpointError
from moejax_kernels.quantization.formats import QuantizedArray, block_of
from moejax_kernels.quantization.minifloats import FP8
from moejax_models.weights.slicing import Region, in_units, map_arrays, shape_of
from moejax_models.weights.specs import WeightSpec

# What follows the module's name in each of its tensors.
_VALUES = (".weight", ".weight_packed", "_blocks", "")
# All of these multiply the values.
_SCALES = (".weight_scale", ".weight_scale_inv", ".qscale_weight", "_scales", "_scale_inv")
_GLOBAL_SCALE, _INVERSE_GLOBAL_SCALE = ".weight_scale_2", ".weight_global_scale"
_INPUT_SCALES = (".input_scale", ".activation_scale", ".qscale_act", "_activation_scale")
_STORED_AS = {"mxfp4": np.uint8, "nvfp4": np.uint8, "int4": np.int32}  # The others are E4M3.

Reader = Callable[[Region], np.ndarray]  # Reads a region of one of a weight's arrays.


def abstract(array: Any, dtype: Any = None) -> Any:
    return jax.ShapeDtypeStruct(array.shape, dtype or array.dtype)


def locate(finder: TensorFinder, spec: WeightSpec, convention: Convention) -> PendingWeight:
    """Finds and checks a weight. The dtype of its values says whether it is quantized."""
    stored = finder.stored(spec.name)
    values = _first(finder, stored, *_VALUES)
    tensor = finder.peek(values)
    if tensor is None or tensor.dtype in FLOATS or len(spec.shape) < 2 or not convention.schemes:
        if tensor and values.name != stored.name and not convention.schemes:
            raise CheckpointError(
                f"the config declares no format for tensor {values.name.format(expert=0)}"
            )
        plain = finder.take(stored, spec.shape)
        return PendingWeight(abstract(plain), lambda region: jax.device_put(plain.read(region)))
    declared = convention.declared(stored.module)
    for scheme in [declared] if declared else convention.schemes:
        if tensor.dtype == _STORED_AS.get(scheme.format, FP8):
            return _quantized(finder, stored, values, spec.shape, scheme)
    raise CheckpointError(
        f"tensor {values.name.format(expert=0)} is {tensor.dtype}, but the config declares "
        + (declared or convention.schemes[0]).format
    )


def _first(finder: TensorFinder, stored: TensorName, *suffixes: str) -> TensorName:
    """The first of a module's tensors that exists, or else the first, to be reported missing."""
    options = [stored.beside(suffix) for suffix in suffixes]
    return next(filter(finder.peek, options), options[0])


def _quantized(
    finder: TensorFinder,
    stored: TensorName,
    values: TensorName,
    shape: tuple[int, ...],
    scheme: Scheme,
) -> PendingWeight:
    want, experts = scheme.abstract(shape), shape[0] if len(shape) == 3 else 1
    rows = block_of(want)[0]
    sizes = stored.sections or shape[-2:-1]
    whole_blocks = rows in (0, 1) or not (any(n % rows for n in sizes) or stored.interleaved)
    transposed = stored.transposed and not values.name.endswith("_blocks")
    if transposed or (stored.parts > 1 and not whole_blocks):
        raise CheckpointError(
            f"moejax cannot split the joined tensor {values.name} in {scheme.format}"
        )

    def unsplit(at: TensorName) -> TensorName:
        """Joined matrices may share one scale."""
        tensor = finder.peek(at)
        return (
            dataclasses.replace(at, parts=1, sections=())
            if tensor and math.prod(tensor.shape) == experts
            else at
        )

    readers = {"values": _values(finder, values, want)}
    at = _first(finder, stored, scheme.scales, *_SCALES)
    dtypes = {"mxfp8": [np.uint8], "mxfp4": [np.uint8], "nvfp4": [FP8]}.get(scheme.format, FLOATS)
    if scheme.format == "fp8-block":
        dtypes = [*FLOATS, np.uint8]
    if rows:
        at = dataclasses.replace(at, sections=tuple(n // rows for n in at.sections))
    scales = finder.take(at if rows else unsplit(at), want.scales.shape, dtypes, squeeze=True)
    if scheme.format == "int4" and scales.dtype != jnp.bfloat16:
        want = dataclasses.replace(want, scales=abstract(scales, np.float32))
    readers["scales"] = lambda region: _scales(scales, region, want.scales.dtype)

    def one_each(at: TensorName) -> Reader:
        located = finder.take(unsplit(at), (*shape[:-2], 1, 1), squeeze=True)
        invert = at.name.endswith(_INVERSE_GLOBAL_SCALE)
        return lambda region: _scales(located, region, np.float32, True) ** (-1 if invert else 1)

    if scheme.format == "nvfp4":
        usual = _GLOBAL_SCALE if values.name.endswith(".weight") else _INVERSE_GLOBAL_SCALE
        at = _first(finder, stored, usual, _GLOBAL_SCALE, _INVERSE_GLOBAL_SCALE)
        readers["global_scale"] = one_each(at)
        for unused in (".input_scale", ".input_global_scale"):  # Activations are never 4-bit here.
            finder.ignore(stored.beside(unused), experts)
    for unused in (".weight_zero_point", ".input_zero_point"):  # Every scheme here is symmetric.
        finder.ignore(stored.beside(unused), experts, only_if_zero=True)
    if scheme.static:
        usual = ".qscale_act" if scheme.scales == ".qscale_weight" else ".input_scale"
        readers["input_scale"] = one_each(_first(finder, stored, usual, *_INPUT_SCALES))
    if scheme.format == "int4":
        finder.ignore(stored.beside(".weight_shape"), experts)  # The config gives it.

    def read(region: Region) -> QuantizedArray:
        return map_arrays(
            lambda name, _, units: jax.device_put(readers[name](in_units(region, units))), want
        )

    return PendingWeight(want, read)


def _values(finder: TensorFinder, at: TensorName, want: QuantizedArray) -> Reader:
    *lead, width = want.values.shape
    dtype = _STORED_AS.get(want.format, FP8)
    # INT4's little-endian words, and gpt-oss's blocks of 16 bytes, are just bytes in a row.
    unit = 4 if want.format == "int4" else 16 if at.name.endswith("_blocks") else 1
    if width % unit or (dtype != FP8 and want.shape[-1] % 2):
        raise CheckpointError(f"{want.shape[-1]} inputs do not fill the words of {at.name}")
    located = finder.take(at, (*lead, width // unit, *([16] if unit == 16 else [])), [dtype])

    def read(region: Region) -> np.ndarray:
        words = located.read(in_units(region, (*[1] * len(lead), unit)))
        return words.view(want.values.dtype).reshape(shape_of(region))

    return read


def _scales(
    located: LocatedTensor, region: Region, dtype: Any, positive: bool = False
) -> np.ndarray:
    scales = located.read(region)
    if scales.dtype == np.uint8 and dtype != np.uint8:  # Block FP8's powers of two, as exponents.
        scales = np.where(scales == 255, np.nan, np.exp2(scales - 127.0))
    scales = scales.astype(dtype, copy=False)
    if positive and not ((scales > 0) & (scales < np.inf)).all():
        name = located.stored.name.replace("{expert}", "*")
        raise CheckpointError(f"tensor {name} has a scale that is not a positive number")
    return scales
