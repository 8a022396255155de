"""Saves a model atomically.

The data goes into a new subfolder. Only when it is all on the disk does one rename replace the
manifest, which names that subfolder. Until then the folder holds what it held.

A subfolder that is not in use, before that rename or after it is replaced, holds a manifest of its
own. By that, the next save recognizes what a killed one left behind.
"""

import concurrent.futures
import contextlib
import dataclasses
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import filelock
import msgspec

from moejax_checkpoints import orbax
from moejax_checkpoints.folders import as_destination, flush
from moejax_checkpoints.hub import MANIFEST
from moejax_checkpoints.orbax.manifest import Manifest, StoredWeight, file_checksum
from moejax_checkpoints.orbax.ownership import abandoned_data, own_manifest, remove_data
from moejax_checkpoints.orbax.schema import StoredConfig
from moejax_checkpoints.tokenizer import Tokenizer
from moejax_kernels.errors import CheckpointError, brief
from moejax_kernels.quantization.formats import Weight
from moejax_models.config import ModelConfig
from moejax_models.weights.slicing import arrays_of

_LOCK = ".moejax.lock"


def check_destination(destination: str | os.PathLike[str], overwrite: bool) -> Path:
    """Raises unless the folder is new, empty, or with `overwrite` a checkpoint of moejax's."""
    folder = as_destination(destination)
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        return folder
    except OSError as error:
        raise CheckpointError(f"cannot save to {folder}: {error.strerror}") from error
    if MANIFEST in names:
        if own_manifest(folder) is None:
            raise CheckpointError(
                f"{folder / MANIFEST} is damaged, newer than this moejax or another program's, "
                "so it is never overwritten; choose another folder"
            )
        if not overwrite:
            raise CheckpointError(f"{folder} already holds a checkpoint; overwrite replaces it")
    elif names and not (
        _LOCK in names and all(n == _LOCK or re.fullmatch(orbax.DATA, n) for n in names)
    ):
        raise CheckpointError(f"{folder} already holds other files, which are never overwritten")
    return folder


def check_source_is_not_rounded(source: Path, destination: Path, dtype: str) -> None:
    """Raises if a model that was loaded in `dtype` would replace the float32 save it came from."""
    if dtype != "bfloat16" or not os.path.isdir(source) or not os.path.isdir(destination):
        return
    manifest = own_manifest(destination) if source.samefile(destination) else None
    if manifest is not None and manifest.weights.get("norm") == StoredWeight("float32"):
        raise CheckpointError(
            f"saving to {destination} would replace its float32 weights with their bfloat16 "
            "rounding; choose another folder, or load with dtype float32"
        )


@dataclasses.dataclass(frozen=True)
class Contents:
    """What a checkpoint holds. `source_files` are the published configs, by file name."""

    config: ModelConfig
    weights: dict[str, Weight]
    tokenizer: Tokenizer | None
    eos_token_ids: tuple[int, ...]
    source_files: Mapping[str, bytes]


def save(
    destination: str | os.PathLike[str],
    contents: Contents,
    overwrite: bool,
    report: Callable[[int], object],
) -> None:
    """Writes a checkpoint. Now and then, `report` gets the number of bytes on the disk so far."""
    folder = check_destination(destination, overwrite)
    data = folder / f"data-{secrets.token_hex(4)}"
    entries = {name: StoredWeight.of(weight) for name, weight in contents.weights.items()}
    manifest = Manifest(
        orbax.VERSION, data.name, contents.eos_token_ids, StoredConfig.of(contents.config), entries
    )
    try:
        with _claimed(folder):
            check_destination(folder, overwrite)  # Another save may have ended meanwhile.
            _remove_abandoned(folder)
            with _removed_unless_committed(data):
                (data / MANIFEST).write_text(manifest.to_json())
                if contents.tokenizer is not None:
                    contents.tokenizer.save_pretrained(data / "tokenizer")
                for name, content in contents.source_files.items():
                    (data / "source").mkdir(exist_ok=True)
                    (data / "source" / name).write_bytes(content)
                _write_weights(data / "weights", contents.weights, report)
                _commit(data, msgspec.structs.replace(manifest, files=_checksums(data)))
            _remove_abandoned(folder)
    except CheckpointError:
        raise
    except Exception as error:  # TensorStore and the tokenizers library have errors of their own.
        code = re.search(r"os_error_code='(\d+)'", str(error))  # At the end of a long message.
        cause = os.strerror(int(code[1])) if code else brief(error)
        raise CheckpointError(f"cannot save to {folder}: {cause}") from error


@contextlib.contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    """Makes the folder and keeps other saves out of it. If this one made it and fails, it goes."""
    new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / _LOCK).acquire(timeout=0)
    except filelock.Timeout:
        raise CheckpointError(f"another save is writing to {folder}") from None
    with lock:
        try:
            yield
        finally:
            if new and set(os.listdir(folder)) <= {_LOCK}:
                shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _removed_unless_committed(data: Path) -> Iterator[None]:
    """Makes `data`. The manifest is the first file in it, and leaves it when the save commits."""
    data.mkdir()
    try:
        yield
    finally:
        if (data / MANIFEST).exists() or not (data / "weights").exists():
            shutil.rmtree(data, ignore_errors=True)


def _remove_abandoned(folder: Path) -> None:
    for data, manifest in abandoned_data(folder).items():
        remove_data(data, manifest)


def _write_weights(path: Path, weights: dict[str, Weight], report: Callable[[int], object]) -> None:
    from moejax_checkpoints.orbax import arrays

    tree = {name: arrays_of(weight) for name, weight in weights.items()}
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        job = pool.submit(arrays.write, path, tree)
        while concurrent.futures.wait([job], timeout=1).not_done:
            with contextlib.suppress(OSError):  # Files are renamed as they are finished.
                report(sum(file.stat().st_size for file in path.parent.rglob("*")))
        job.result()
    # Orbax needs only that this file exists. It writes the absolute path there, which would tell
    # whoever gets the checkpoint about its maker's folders.
    (path / "commit_success.txt").write_bytes(b"")


def _checksums(data: Path) -> dict[str, str]:
    return {
        path.relative_to(data).as_posix(): file_checksum(path)
        for path in sorted(data.glob("*/**/*"))
        if path.is_file() and not re.fullmatch(orbax.CHUNK, path.name)
    }


def _commit(data: Path, manifest: Manifest) -> None:
    """Makes `data` the folder's checkpoint, and marks the data that it replaces for removal."""
    folder, finished = data.parent, data / f"{MANIFEST}.new"
    finished.write_text(manifest.to_json())
    finished.replace(data / MANIFEST)
    flush(*data.rglob("*"), data, folder)
    replaced = own_manifest(folder)
    if replaced is not None and not (folder / replaced.data).is_symlink():
        marker = folder / replaced.data / MANIFEST
        # Without the marker the old data merely stays, which is no reason to lose the new.
        with contextlib.suppress(OSError), marker.open("x") as file:
            file.write(replaced.to_json())
    os.replace(data / MANIFEST, folder / MANIFEST)
    flush(folder)
