"""Name tables: where each of the model's weights is found in a checkpoint."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np

from moejax_checkpoints.errors import CheckpointError
from moejax_checkpoints.tensors import Tensor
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
    """A weight's runs of equal length, in order: (tensor, first element) for each."""

    shape: tuple[int, ...]
    runs: Sequence[tuple[Tensor, int]]

    def read(self) -> np.ndarray:
        out = np.empty(self.shape, self.runs[0][0].dtype)
        for row, (tensor, first) in zip(out.reshape(len(self.runs), -1), self.runs, strict=True):
            tensor.read_into(row, first)
        return out


def locate(
    specs: Sequence[WeightSpec], table: NameTable, tensors: Mapping[str, Tensor]
) -> dict[str, Located]:
    """Matches weights with tensors. Raises if a tensor is missing, misshapen or left over."""
    located, unused = {}, dict.fromkeys(tensors)
    for spec in specs:
        number = re.match(r"layers\.(\d+)\.", spec.name)
        stored = table[re.sub(r"^layers\.\d+", "layers.{layer}", spec.name)]
        each_expert = "{expert}" in stored.name
        shape = spec.shape[1:] if each_expert else spec.shape
        matrices, size = math.prod(shape[:-2]), math.prod(shape[-2:])
        if stored.parts > 1:
            shape = (*shape[:-2], shape[-2] * stored.parts, shape[-1])
        runs: list[tuple[Tensor, int]] = []
        for expert in range(spec.shape[0] if each_expert else 1):
            name = stored.name.format(layer=number and number[1], expert=expert)
            tensor = _checked(tensors, name, shape)
            if runs and tensor.dtype != runs[0][0].dtype:
                raise CheckpointError(f"tensor {name} is {tensor.dtype}, unlike the other experts")
            runs += [(tensor, (i * stored.parts + stored.part) * size) for i in range(matrices)]
            unused.pop(name, None)
        located[spec.name] = Located(spec.shape, runs)
    if unused:
        more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        raise CheckpointError(f"the config has no place for tensor {next(iter(unused))!r}{more}")
    return located


def _checked(tensors: Mapping[str, Tensor], name: str, shape: tuple[int, ...]) -> Tensor:
    if name not in tensors:
        raise CheckpointError(f"tensor {name} is missing from the checkpoint")
    tensor = tensors[name]
    if tensor.shape != shape:
        raise CheckpointError(
            f"tensor {name} has shape {list(tensor.shape)}, but the config needs {list(shape)}"
        )
    if tensor.dtype not in _FLOATS:
        raise CheckpointError(f"tensor {name} is {tensor.dtype}, not bfloat16, float16 or float32")
    return tensor
