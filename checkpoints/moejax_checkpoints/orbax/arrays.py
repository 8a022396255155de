"""Writes arrays as an Orbax checkpoint in which every chunk has a checksum.

Orbax's own handlers have no option for TensorStore's CRC-32C codec, so a handler of ours writes the
Zarr arrays. Orbax restores them like any others, and TensorStore verifies each chunk that it reads.
"""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore

_CHUNK_BYTES = 2**25  # Chunks are compressed in parallel, and a reader of a slice skips the others.
_CODECS = [
    {"name": "bytes", "configuration": {"endian": "little"}},
    {"name": "zstd", "configuration": {"level": 1}},
    {"name": "crc32c"},
]


def write(path: Path, tree: Any) -> None:
    """Writes a pytree of arrays, with a folder for each so that no file names another."""
    registry = ocp.type_handlers.create_type_handler_registry((object, _ChecksummedArrays()))
    handler = ocp.PyTreeCheckpointHandler(
        use_ocdbt=False, use_zarr3=True, type_handler_registry=registry
    )
    logging.getLogger("absl").addFilter(_worth_showing)
    ocp.Checkpointer(handler).save(path, args=ocp.args.PyTreeSave(tree))


class _ChecksummedArrays(ocp.type_handlers.NumpyHandler):
    """Takes JAX and NumPy arrays, and holds one at a time on the host."""

    _array_metadata_store = None  # Orbax looks for this, and warns on every save if it is missing.

    async def serialize(
        self, values: Sequence[Any], infos: Sequence[Any], args: Any = None
    ) -> list[Any]:
        for value, info in zip(values, infos, strict=True):
            grid = {"chunk_shape": _chunk_shape(value.shape, value.dtype.itemsize)}
            spec = {
                "driver": "zarr3",
                "kvstore": {"driver": "file", "path": f"{info.parent_dir / info.name}/"},
                "metadata": {
                    "chunk_grid": {"name": "regular", "configuration": grid},
                    "chunk_key_encoding": {"name": "v2"},  # Chunks are files such as 0.0.
                    "codecs": _CODECS,
                },
                "store_data_equal_to_fill_value": True,  # So a missing chunk is always an error.
            }
            store = await tensorstore.open(spec, create=True, dtype=value.dtype, shape=value.shape)
            await store.write(_to_host(value), can_reference_source_data_indefinitely=True)
        return []


def _chunk_shape(shape: Sequence[int], itemsize: int) -> list[int]:
    chunk = list(shape)
    while math.prod(chunk) * itemsize > _CHUNK_BYTES:
        longest = chunk.index(max(chunk))
        chunk[longest] = -(-chunk[longest] // 2)
    return chunk


def _to_host(array: Any) -> np.ndarray:
    """A JAX array keeps its host copy for as long as it lives, so this copies from an alias."""
    if isinstance(array, jax.Array):
        shards = [shard.data for shard in array.addressable_shards]
        array = jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)
    return np.asarray(array)


def _worth_showing(record: logging.LogRecord) -> bool:
    """Drops a warning that every save gives."""
    return "Skipping merge of OCDBT" not in record.getMessage()
