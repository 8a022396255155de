"""Name tables: where each of the model's weights is found in a checkpoint."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from moejax_checkpoints.errors import CheckpointError
from moejax_checkpoints.tensors import Tensor
from moejax_kernels.quantized import BLOCKS, FP8
from moejax_models.weights import WeightSpec

_FLOATS = (jnp.bfloat16, np.float16, np.float32)


@dataclasses.dataclass(frozen=True)
class Stored:
    """A weight's tensor, in whose name `{layer}` stands for the layer's number.

    With `{expert}` in the name, each expert has a tensor of its own. With `parts`, that many
    matrices are joined along their outputs, and this weight is number `part` of them.
    """

    name: str
    part: int = 0
    parts: int = 1


NameTable = Mapping[str, Stored]  # By the model's weight name, with `{layer}` for the number.


@dataclasses.dataclass(frozen=True)
class Located:
    """An array's runs of equal length, in order: (tensor, first element) for each."""

    shape: tuple[int, ...]
    runs: Sequence[tuple[Tensor, int]]

    def read(self) -> np.ndarray:
        out = np.empty(self.shape, self.runs[0][0].dtype)
        for row, (tensor, first) in zip(out.reshape(len(self.runs), -1), self.runs, strict=True):
            tensor.read_into(row, first)
        return out


class Finder:
    """Matches weights with tensors, and keeps track of the tensors that are left over."""

    def __init__(self, tensors: Mapping[str, Tensor], table: NameTable, prefix: str) -> None:
        self._tensors, self._table, self._prefix = tensors, table, prefix
        self._unused = dict.fromkeys(tensors)

    def stored(self, name: str) -> Stored:
        """Where the weight `name` is, with only `{expert}` left open."""
        number = re.match(r"layers\.(\d+)\.", name)
        stored = self._table[re.sub(r"^layers\.\d+", "layers.{layer}", name)]
        tensor = stored.name.replace("{layer}", number[1] if number else "")
        return dataclasses.replace(stored, name=self._prefix + tensor)

    def dtype(self, stored: Stored) -> np.dtype[Any] | None:
        """The dtype of a weight's first tensor, or None if the checkpoint lacks it."""
        tensor = self._tensors.get(stored.name.format(expert=0))
        return tensor.dtype if tensor else None

    def weight(self, spec: WeightSpec, format: str | None) -> list[Located]:
        """A weight's values, and its scales if it is stored in the checkpoint's `format`."""
        stored = self.stored(spec.name)
        if not (format and spec.role == "matrix" and self.dtype(stored) == FP8):
            return [self.take(stored, spec.shape)]
        scales = dataclasses.replace(stored, name=stored.name + "_scale_inv")
        grid = (*spec.shape[:-1], -(-spec.shape[-1] // BLOCKS[format][1]))
        return [self.take(stored, spec.shape, (FP8,)), self.take(scales, grid, (np.uint8,))]

    def scalar(self, name: str) -> Located | None:
        """The one number in a tensor, if the checkpoint has that tensor."""
        if name not in self._tensors:
            return None
        return self.take(Stored(name), (1,) if self._tensors[name].shape else ())

    def take(
        self, stored: Stored, shape: tuple[int, ...], dtypes: Sequence[Any] = _FLOATS
    ) -> Located:
        """An array of `shape`. Raises if a tensor of it is missing, misshapen or mistyped."""
        each_expert = "{expert}" in stored.name
        wanted = shape[1:] if each_expert else shape
        matrices, size = math.prod(wanted[:-2]), math.prod(wanted[-2:])
        if stored.parts > 1:
            wanted = (*wanted[:-2], wanted[-2] * stored.parts, wanted[-1])
        runs: list[tuple[Tensor, int]] = []
        for expert in range(shape[0] if each_expert else 1):
            tensor = self._checked(stored.name.format(expert=expert), wanted, dtypes)
            dtypes = [tensor.dtype]  # The experts are read into one array.
            runs += [(tensor, (i * stored.parts + stored.part) * size) for i in range(matrices)]
        return Located(shape, runs)

    def check_all_used(self) -> None:
        if self._unused:
            first, *others = self._unused
            more = f" and {len(others)} more" if others else ""
            raise CheckpointError(f"the config has no place for tensor {first!r}{more}")

    def _checked(self, name: str, shape: tuple[int, ...], dtypes: Sequence[Any]) -> Tensor:
        if name not in self._tensors:
            raise CheckpointError(f"tensor {name} is missing from the checkpoint")
        tensor = self._tensors[name]
        if tensor.shape != shape:
            raise CheckpointError(
                f"tensor {name} has shape {list(tensor.shape)}, but the config needs {list(shape)}"
            )
        if tensor.dtype not in dtypes:
            names = " or ".join(np.dtype(dtype).name for dtype in dtypes)
            raise CheckpointError(f"tensor {name} is {tensor.dtype}, not {names}")
        self._unused.pop(name, None)
        return tensor
