"""Saves a model atomically.

The data goes into a new subfolder. Only when it is all on the disk does one rename replace the
manifest, which names that subfolder. Until then the folder holds what it held.
"""

import concurrent.futures
import contextlib
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import filelock
import jax

from moejax_checkpoints import saved
from moejax_checkpoints.errors import CheckpointError, brief
from moejax_checkpoints.files import MANIFEST
from moejax_checkpoints.saved.manifest import Manifest, entry_for
from moejax_checkpoints.tokenizer import Tokenizer
from moejax_kernels.quantized import Weight
from moejax_models.config import ModelConfig
from moejax_models.pieces import parts_of

_LOCK = ".moejax.lock"
_CHUNK_BYTES = 2**28  # Of an array's files, so that a reader of a slice need not read it all.


def check_destination(destination: str | os.PathLike[str], overwrite: bool) -> Path:
    """Raises unless the folder is new, empty, or with `overwrite` a checkpoint of moejax's."""
    if not isinstance(destination, str | os.PathLike) or not os.fspath(destination):
        raise CheckpointError(f"the destination must be a folder; got {destination!r}")
    folder = Path(destination).expanduser().absolute()
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        return folder
    except OSError as error:
        raise CheckpointError(f"cannot save to {folder}: {error.strerror}") from error
    if MANIFEST in names:
        if not overwrite:
            raise CheckpointError(f"{folder} already holds a checkpoint; overwrite replaces it")
    elif names and not (
        _LOCK in names and all(n == _LOCK or re.fullmatch(saved.DATA, n) for n in names)
    ):
        raise CheckpointError(f"{folder} already holds other files, which are never overwritten")
    return folder


def save(
    destination: str | os.PathLike[str],
    config: ModelConfig,
    weights: dict[str, Weight],
    tokenizer: Tokenizer | None,
    eos_token_ids: Sequence[int],
    overwrite: bool,
    report: Callable[[int], object],
) -> None:
    """Writes a checkpoint. Now and then, `report` gets the number of bytes on the disk so far."""
    folder = check_destination(destination, overwrite)
    data = folder / f"data-{secrets.token_hex(4)}"
    entries = {name: entry_for(weight) for name, weight in weights.items()}
    manifest = Manifest(saved.VERSION, data.name, tuple(eos_token_ids), config, entries)
    try:
        with _claimed(folder), _removed_unless_committed(data):
            check_destination(folder, overwrite)  # Another save may have ended meanwhile.
            for unfinished in list(folder.glob(f"data-*/{MANIFEST}")):  # Of saves that were killed.
                if re.fullmatch(saved.DATA, unfinished.parent.name):
                    shutil.rmtree(unfinished.parent)
            data.mkdir()
            (data / MANIFEST).write_text(manifest.to_json())
            if tokenizer is not None:
                tokenizer.save_pretrained(data / "tokenizer")
            _write_weights(data / "weights", weights, report)
            _flush(*data.rglob("*"), data, folder)
            os.replace(data / MANIFEST, folder / MANIFEST)
            _flush(folder)
            for old in folder.iterdir():
                if old != data and re.fullmatch(saved.DATA, old.name):
                    shutil.rmtree(old, ignore_errors=True)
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
            if new and not (folder / MANIFEST).exists():
                shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _removed_unless_committed(data: Path) -> Iterator[None]:
    """The manifest is the first file into `data`, and leaves it in the moment of commitment."""
    try:
        yield
    finally:
        if (data / MANIFEST).exists() or not (data / "weights").exists():
            shutil.rmtree(data, ignore_errors=True)


def _write_weights(path: Path, weights: dict[str, Weight], report: Callable[[int], object]) -> None:
    ocp, tree = saved.orbax(), {name: parts_of(weight) for name, weight in weights.items()}
    chunks = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES), tree)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        job = pool.submit(saved.checkpointer().save, path, args=ocp.args.PyTreeSave(tree, chunks))
        while concurrent.futures.wait([job], timeout=1).not_done:
            with contextlib.suppress(OSError):  # Files are renamed as they are finished.
                report(sum(file.stat().st_size for file in path.parent.rglob("*")))
        job.result()


def _flush(*paths: Path) -> None:
    """Waits until files and folders are on the disk. Windows cannot open a folder to do so."""
    for path in paths if os.name == "posix" else ():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
