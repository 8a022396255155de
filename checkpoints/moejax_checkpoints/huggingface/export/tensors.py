"""Inverts a name table: a model's weights as the tensors of its published layout."""

import collections
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from moejax_checkpoints.huggingface.export.conventions import Convention
from moejax_checkpoints.huggingface.names import TensorName
from moejax_kernels.errors import CheckpointError
from moejax_kernels.quantization.formats import QuantizedArray, Weight
from moejax_models.weights.slicing import arrays_of, units_of

NamedArrays = Iterator[tuple[str, np.ndarray]]


def published_tensors(
    weights: Mapping[TensorName, Weight], convention: Convention, dtype: str
) -> NamedArrays:
    """Yields each tensor. Only one weight, or those that are joined, are on the host at a time."""
    for parts in _by_tensor(weights):
        at, first = parts[0], weights[parts[0]]
        for kind in arrays_of(first):
            arrays = [_on_host(arrays_of(weights[part])[kind]) for part in parts]
            is_shared = at.sections and not units_of(first)[kind][0]  # One scale for all sections.
            array = arrays[0] if is_shared else _joined(arrays, at, first.shape[0])
            if isinstance(first, QuantizedArray):
                name = at.beside(convention.suffixes[kind]).name
                array = _as_stored(array, kind, first.format, name)
            else:
                name = at.name
                array = _narrowed(array.swapaxes(1, 2) if at.transposed else array, dtype)
            yield from _by_expert(name, array)
        if isinstance(first, QuantizedArray) and first.format == "int4":
            sizes = sum(weights[part].shape[-2] for part in parts), first.shape[-1]
            shape = np.broadcast_to(np.array(sizes, np.int64), (*first.shape[:-2], 2))
            yield from _by_expert(at.beside(".weight_shape").name, shape)


def check_sections(weights: Mapping[TensorName, Weight]) -> None:
    """Raises unless the weights that are sections of one tensor can share its format and scales."""

    def can_join(at: TensorName, first: Weight, other: Weight) -> bool:
        if len({jax.tree.structure(weight) for weight in (first, other)}) > 1:
            return False
        rows = {kind: units_of(first)[kind][0] for kind in arrays_of(first)}
        return all(
            not any(size % unit for size in at.sections)
            if unit
            else np.array_equal(arrays_of(first)[kind], arrays_of(other)[kind])
            for kind, unit in rows.items()
        )

    for at, *others in _by_tensor(weights):
        if at.sections and not all(can_join(at, weights[at], weights[one]) for one in others):
            raise CheckpointError(
                f"tensor {at.name} joins matrices that are quantized apart, in a way that one "
                'tensor cannot hold; load it with exclude="attention", or save it as orbax'
            )


def cache_scale_tensors(module: str, scales: Any) -> NamedArrays:
    """A layer's scales for an FP8 cache [2], if it was calibrated."""
    scales = np.asarray(scales)
    if (scales != 1).any():
        for kind, scale in zip("kv", scales, strict=True):
            yield f"{module}.{kind}_scale", np.asarray(scale)


def _on_host(array: Any) -> np.ndarray:
    """JAX keeps the host's copy for as long as an array lives, so this takes that of a copy."""
    return np.asarray(jnp.copy(array) if isinstance(array, jax.Array) else array)


def _by_tensor(names: Iterable[TensorName]) -> list[list[TensorName]]:
    """The parts of each tensor, in their order."""
    by_tensor = collections.defaultdict(list)
    for at in sorted(names, key=lambda at: at.part):
        by_tensor[at.name].append(at)
    return list(by_tensor.values())


def _joined(arrays: list[np.ndarray], at: TensorName, rows: int) -> np.ndarray:
    """One array of each part as one tensor. `at` is the first part, whose weight has `rows`."""
    if len(arrays) == 1:
        return arrays[0]
    if at.sections:
        turns = np.hstack([array.reshape(at.turns(rows), -1) for array in arrays])
        return turns.reshape(-1, *(1,) * at.depthwise, *arrays[0].shape[1:])
    stacked, shape = np.stack(arrays, at.axis + at.interleaved), arrays[0].shape
    return stacked.reshape(*shape[: at.axis], -1, *shape[at.axis + 1 :])


def _narrowed(array: np.ndarray, dtype: str) -> np.ndarray:
    """The few weights that moejax keeps in float32 get the model's dtype, if that loses nothing."""
    if array.dtype == dtype:
        return array
    narrow = array.astype(dtype)
    return narrow if np.array_equal(narrow, array) else array


def _as_stored(array: np.ndarray, kind: str, format: str, name: str) -> np.ndarray:
    """One of a quantized weight's arrays, in the shape and dtype that its convention has."""
    if name.endswith("_blocks"):
        return array.reshape(*array.shape[:-1], -1, 16)
    if kind == "values":
        return np.ascontiguousarray(array).view(np.int32) if format == "int4" else array
    if kind == "scales" and format != "fp8-tensor":
        return array
    return 1 / array[..., 0] if kind == "global_scale" else array[..., 0]


def _by_expert(name: str, array: np.ndarray) -> NamedArrays:
    if "{expert}" not in name:
        yield name, array
        return
    for expert, own in enumerate(array):
        yield name.format(expert=expert), own
