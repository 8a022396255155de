"""Reads tensors from safetensors files, whole or in part, and writes them.

The safetensors library maps whole files, which counts towards the process's memory, and its NumPy
side has no FP8. The format is a length, a JSON header and raw bytes, so it is handled here.
"""

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from moejax_kernels.errors import CheckpointError, brief

_DTYPES = {
    "BF16": jnp.bfloat16,
    "F16": np.float16,
    "F32": np.float32,
    "F64": np.float64,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
    "F8_E8M0": np.uint8,
    "BOOL": np.bool_,
    "U8": np.uint8,
    "U16": np.uint16,
    "U32": np.uint32,
    "U64": np.uint64,
    "I8": np.int8,
    "I16": np.int16,
    "I32": np.int32,
    "I64": np.int64,
}
_LONGEST_HEADER = 100_000_000  # The format's own limit.
# A trillion parameters in NVFP4 take 280,000 tensors.
MAX_TENSORS_IN_FILE, MAX_TENSORS = 500_000, 1_000_000
# One thread copies from the page cache far more slowly than a GPU takes the bytes.
_READ_THREADS, _READ_BYTES = 8, 2**24

Read = Callable[[], None]


@dataclasses.dataclass(frozen=True)
class Tensor:
    """Where a tensor lies in a file."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def reads_into(self, out: np.ndarray) -> list[Read]:
        """The reads that together fill the contiguous array `out` with all of the tensor."""
        data = out.reshape(-1).view(np.uint8)
        starts = range(0, len(data), _READ_BYTES)
        return [functools.partial(self._read, at, data[at : at + _READ_BYTES]) for at in starts]

    def _read(self, start: int, out: np.ndarray) -> None:
        with self.path.open("rb") as file:
            file.seek(self.offset + start)
            if file.readinto(out.data) != out.nbytes:
                raise CheckpointError(f"{self.path} was truncated while it was being read")

    def mapped(self) -> np.ndarray:
        """The tensor as an array, of which only the parts that are used are read."""
        size = math.prod(self.shape) * self.dtype.itemsize
        try:
            data = np.memmap(self.path, np.uint8, "r", self.offset, (size,))
        except ValueError:
            raise CheckpointError(f"{self.path} was truncated while it was being read") from None
        return data.view(self.dtype).reshape(self.shape)


def run_reads(reads: Sequence[Read], size: int) -> None:
    """Runs reads of `size` bytes in all, in several threads if they are large."""
    threads = min(_READ_THREADS, len(reads), size // _READ_BYTES + 1)

    def run(first: int) -> None:
        for read in reads[first::threads]:
            read()

    if threads == 1:
        return run(0)
    with ThreadPoolExecutor(_READ_THREADS) as pool:
        list(pool.map(run, range(threads)))


def list_tensors(paths: Iterable[Path], is_wanted: Callable[[str], bool]) -> dict[str, Tensor]:
    """Every wanted tensor in the files, from their headers alone."""
    tensors: dict[str, Tensor] = {}
    for path in paths:
        for name, tensor in _read_header(path, is_wanted).items():
            if name in tensors:
                raise CheckpointError(f"{name!r} is in both {tensors[name].path} and {path}")
            tensors[name] = tensor
        if len(tensors) > MAX_TENSORS:
            raise CheckpointError(
                f"{path.parent} has more than the limit of {MAX_TENSORS:,} tensors"
            )
    return tensors


def write_file(
    path: Path, tensors: Mapping[str, np.ndarray], report: Callable[[int], object]
) -> None:
    """Writes the tensors and reports their sizes. Wide dtypes go first, to keep all aligned."""
    dtypes = {np.dtype(dtype): name for name, dtype in _DTYPES.items()}
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, array in ordered:
        offsets = [end, end := end + array.nbytes]
        header[name] = {"dtype": dtypes[array.dtype], "shape": array.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, array in ordered:
            report(file.write(array.ravel().view(np.uint8).data))


def _read_header(path: Path, is_wanted: Callable[[str], bool]) -> dict[str, Tensor]:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            start = file.read(8)
            if start == b"version ":
                raise CheckpointError(f"{path} is a Git LFS pointer; run `git lfs pull`")
            length = int.from_bytes(start, "little")
            if length > _LONGEST_HEADER:
                raise CheckpointError(f"{path} is not a safetensors file")
            if 8 + length > size:
                raise CheckpointError(f"{path} is truncated inside its header, at {size} bytes")
            content = file.read(length)
        # Each tensor is one JSON object and two arrays, and parsing costs memory for each.
        if content.count(b"{") + content.count(b"[") > 3 * MAX_TENSORS_IN_FILE + 2:
            raise CheckpointError(
                f"{path} has more than the limit of {MAX_TENSORS_IN_FILE:,} tensors in one file"
            )
        header = json.loads(content)
        header.pop("__metadata__", None)
        wanted = filter(is_wanted, header)
        return {name: _locate(path, name, header[name], 8 + length, size) for name in wanted}
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {brief(error)}") from error
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"{path} has a damaged header: {brief(error)}") from error


def _locate(path: Path, name: str, entry: dict[str, Any], data: int, size: int) -> Tensor:
    if entry["dtype"] not in _DTYPES:
        raise CheckpointError(f"{name!r} in {path} has the unknown dtype {entry['dtype']!r}")
    dtype, shape = np.dtype(_DTYPES[entry["dtype"]]), tuple(entry["shape"])
    begin, end = entry["data_offsets"]
    whole = all(isinstance(n, int) and n >= 0 for n in (*shape, begin, end))
    if not whole or end - begin != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"the offsets of {name!r} do not fit its shape")
    if data + end > size:
        raise CheckpointError(
            f"{path} is truncated: {name!r} ends at byte {data + end:,}, the file at {size:,}"
        )
    return Tensor(path, data + begin, shape, dtype)
