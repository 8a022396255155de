"""Name tables: where each of the model's weights is found in a checkpoint."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from moejax_checkpoints.huggingface.safetensors import Read, Tensor, run_reads
from moejax_kernels.errors import CheckpointError
from moejax_models.weights.slicing import Region, full_region, shape_of

FLOATS = (jnp.bfloat16, np.float16, np.float32)


@dataclasses.dataclass(frozen=True)
class TensorName:
    """A weight's tensor.

    Attributes:
        name: in it, `{layer}` stands for the layer's number. With `{expert}`, each expert has a
            tensor of its own; without, the experts are stacked.
        part, parts: so many matrices are joined along their outputs, and this is number `part`.
        axis: that of the outputs: 1 in stacked experts, and 0 in one matrix.
        interleaved: whether those take turns row by row, in place of following one another.
        transposed: whether the unquantized tensor is [..., inputs, outputs].
        sections: for parts along the first axis that take turns several rows at a time, the rows
            of each in one turn.
        depthwise: whether the tensor is a convolution's [channels, 1, width].
    """

    name: str
    part: int = 0
    parts: int = 1
    axis: int = 1
    interleaved: bool = False
    transposed: bool = False
    sections: tuple[int, ...] = ()
    depthwise: bool = False

    @property
    def module(self) -> str:
        """The name that a quantization config knows it by; for experts, the first one's."""
        return self.name.removesuffix(".weight").replace("{expert}", "0")

    def beside(self, suffix: str) -> "TensorName":
        """Another tensor of the same module, such as its scales."""
        name = self.name.removesuffix(".weight") + suffix
        return dataclasses.replace(self, name=name, transposed=False)

    def joined_size(self, size: int) -> int:
        """The tensor's length along `axis`, if this part's is `size`."""
        return self.turns(size) * sum(self.sections) if self.sections else size * self.parts

    def turns(self, size: int) -> int:
        """How often the `sections` repeat, if this part has `size` rows."""
        return size // self.sections[self.part]


# By the model's weight name, with `{layer}` for the number. An entry with the number itself wins.
NameTable = Mapping[str, TensorName]


Renames = Sequence[tuple[str, str]]  # Regular expressions and their replacements, in order.


def renamed(name: str, renames: Renames) -> str:
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name


def as_fused(name: str, stored: TensorName) -> TensorName | None:
    """Where transformers 5 keeps the weight `name`, if it stacks or joins it with others."""
    matrix, module = name.rpartition(".")[2], stored.name.rsplit(".", 2)[0]
    is_expert, part = "{expert}" in stored.name, int(matrix == "up")
    stack = module.removesuffix(".{expert}")
    if matrix in ("gate", "up") and stored.parts == 1:
        suffix = "" if is_expert else ".weight"
        return TensorName(f"{stack}.gate_up_proj{suffix}", part, parts=2, axis=int(is_expert))
    return TensorName(f"{stack}.down_proj") if is_expert else None


def tensor_name_of(table: NameTable, name: str, prefix: str = "") -> TensorName:
    """Where the weight `name` is, with only `{expert}` left open."""
    number = re.match(r"layers\.(\d+)\.", name)
    stored = table.get(name) or table[re.sub(r"^layers\.\d+", "layers.{layer}", name)]
    tensor = stored.name.replace("{layer}", number[1] if number else "")
    return dataclasses.replace(stored, name=prefix + tensor)


@dataclasses.dataclass(frozen=True)
class LocatedTensor:
    """An array of `shape`, in one tensor or in one for each expert."""

    shape: tuple[int, ...]
    tensors: Sequence[Tensor]
    stored: TensorName

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.tensors[0].dtype

    def read(self, region: Region = ()) -> np.ndarray:
        """Reads the whole array, or a region of its first axes."""
        region += full_region(self.shape)[len(region) :]
        out = np.empty(shape_of(region), self.dtype)
        if "{expert}" in self.stored.name:
            reads = [
                read
                for number, tensor in enumerate(self.tensors[region[0]])
                for read in self._reads(out[number, ...], tensor, self.shape[1:], region[1:])
            ]
        else:
            reads = self._reads(out, self.tensors[0], self.shape, region)
        run_reads(reads, out.nbytes)
        return out

    def _reads(
        self, out: np.ndarray, tensor: Tensor, shape: tuple[int, ...], region: Region
    ) -> list[Read]:
        if out.shape == shape and self.stored.parts == 1 and not self.stored.transposed:
            return tensor.reads_into(out)
        return [functools.partial(self._copy_part, out, tensor, shape, region)]

    def _copy_part(
        self, out: np.ndarray, tensor: Tensor, shape: tuple[int, ...], region: Region
    ) -> None:
        at = self.stored
        array = tensor.mapped().swapaxes(1, 2) if at.transposed else tensor.mapped()
        if at.sections:
            turns = array.reshape(at.turns(shape[0]), sum(at.sections), -1)
            array = turns[:, sum(at.sections[: at.part]) :][:, : at.sections[at.part]]
        elif at.parts > 1:
            split = (shape[at.axis], at.parts) if at.interleaved else (at.parts, shape[at.axis])
            array = array.reshape(*shape[: at.axis], *split, *shape[at.axis + 1 :])
            array = np.moveaxis(array, at.axis + at.interleaved, 0)[at.part]
        out[...] = array.reshape(shape)[region]


class TensorFinder:
    """Matches weights with tensors, and keeps track of the tensors that are left over."""

    def __init__(self, tensors: Mapping[str, Tensor], table: NameTable, prefix: str) -> None:
        self._tensors, self._table, self._prefix = tensors, table, prefix
        self._unused = dict.fromkeys(tensors)

    def stored(self, name: str) -> TensorName:
        """Where a weight is: as the name table has it, unless the checkpoint has it fused."""
        stored = tensor_name_of(self._table, name, self._prefix)
        fused = as_fused(name, stored)
        return fused if fused and self.peek(fused) else stored

    def peek(self, stored: TensorName) -> Tensor | None:
        """A weight's first tensor, if the checkpoint has it."""
        return self._tensors.get(stored.name.format(expert=0))

    def ignore(self, stored: TensorName, experts: int, only_if_zero: bool = False) -> None:
        """Keeps a weight's tensors, if it has any, from counting as left over."""
        for name in {stored.name.format(expert=n) for n in range(experts)} & self._unused.keys():
            if not (only_if_zero and self._tensors[name].mapped().any()):
                del self._unused[name]

    def take(
        self,
        stored: TensorName,
        shape: tuple[int, ...],
        dtypes: Sequence[Any] = FLOATS,
        *,
        squeeze: bool = False,
    ) -> LocatedTensor:
        """An array of `shape`. Raises if a tensor of it is missing, misshapen or mistyped.

        With `squeeze`, a tensor may have more or fewer axes of length 1. Only stacked experts can
        be transposed.
        """
        if "{expert}" in stored.name:
            names = [stored.name.format(expert=expert) for expert in range(shape[0])]
            # The experts are read into one array, so all must have the first one's dtype.
            dtypes = [self._checked(names[0], shape[1:], dtypes, squeeze).dtype]
            tensors = [self._checked(name, shape[1:], dtypes, squeeze) for name in names]
            return LocatedTensor(shape, tensors, stored)
        wanted = tuple(
            stored.joined_size(n) if axis == stored.axis else n for axis, n in enumerate(shape)
        )
        if stored.depthwise:
            wanted = (wanted[0], 1, *wanted[1:])
        if stored.transposed:
            wanted = (wanted[0], *wanted[:0:-1])
        return LocatedTensor(shape, [self._checked(stored.name, wanted, dtypes, squeeze)], stored)

    def check_all_used(self) -> None:
        if self._unused:
            first, *others = self._unused
            more = f" and {len(others)} more" if others else ""
            raise CheckpointError(f"the config has no place for tensor {first!r}{more}")

    def _checked(
        self, name: str, shape: tuple[int, ...], dtypes: Sequence[Any], squeeze: bool
    ) -> Tensor:
        if name not in self._tensors:
            raise CheckpointError(f"tensor {name} is missing from the checkpoint")
        tensor = self._tensors[name]
        fits = tensor.shape == shape
        if squeeze and len(tensor.shape) != len(shape):
            fits = [n for n in tensor.shape if n != 1] == [n for n in shape if n != 1]
        if not fits:
            raise CheckpointError(
                f"tensor {name} has shape {list(tensor.shape)}, but the config needs {list(shape)}"
            )
        if tensor.dtype not in dtypes:
            names = " or ".join(np.dtype(dtype).name for dtype in dtypes)
            raise CheckpointError(f"tensor {name} is {tensor.dtype}, not {names}")
        self._unused.pop(name, None)
        return tensor
