"""Keeps compiled programs between processes, under JAX's own keys.

A key is a hash of the lowered program, the compiler's options, the libraries' versions and the
devices, so nothing that has changed can find an old program. moejax only supplies the store, and
only while it is at work, so the user's own JAX programs and settings are left as they are.
"""

import contextlib
import hashlib
import os
import threading
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache, config  # JAX has no public way to replace its store.

from moejax.utils import files
from moejax_kernels import triton_builds

MAX_BYTES = 2**31
_MIN_SECONDS = 0.1  # A program that compiles faster than this is not worth a file.
_CHECKSUM_BYTES = 32


class CheckedStore:
    """Bytes by key, with the two methods that JAX asks of its compilation cache.

    Every entry starts with a checksum. A damaged one counts as missing, so it is made again. Beyond
    `max_bytes`, the entries that were used longest ago are deleted.
    """

    def __init__(self, folder: Path, max_bytes: int = MAX_BYTES) -> None:
        self._path, self._max_bytes = folder, max_bytes  # JAX reads `_path`.

    def get(self, key: str) -> bytes | None:
        """The value, or None if it is missing, unreadable or damaged."""
        try:
            content = (self._path / key).read_bytes()
        except OSError:
            return None
        with contextlib.suppress(OSError):  # A folder that is read-only still serves.
            os.utime(self._path / key)
        checksum, value = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        return value if checksum == hashlib.sha256(value).digest() else None

    def put(self, key: str, value: bytes) -> None:
        try:
            # The entries are machine code, so no other user may write them.
            self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
            with files.replacing(self._path / key, uuid.uuid4().hex) as file:
                file.write(hashlib.sha256(value).digest() + value)
            self._evict()
        except OSError as error:
            message = f"compiled programs cannot be kept in {self._path}: {error.strerror}"
            warnings.warn(message, stacklevel=1)

    def _evict(self) -> None:
        entries = []
        for path in filter(Path.is_file, self._path.iterdir()):
            with contextlib.suppress(FileNotFoundError):  # Another process may be evicting too.
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
        total = 0
        for _, size, path in sorted(entries, reverse=True):
            if (total := total + size) > self._max_bytes:
                path.unlink(missing_ok=True)


class _Installation:
    """Installs the store in JAX and in Triton for as long as any thread is inside."""

    def __init__(self) -> None:
        self._lock, self._threads = threading.Lock(), 0
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._threads and _setting("enable_compilation_cache"):
                self._install()
            self._threads += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._threads -= 1
            if not self._threads:
                self._undo.close()

    def _install(self) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        folder, users = Path(home, "moejax", "compiled"), _setting("compilation_cache_dir")
        if users and "://" not in users:  # JAX keeps the programs there itself.
            folder = Path(users, "moejax-kernels")
        limit = _setting("compilation_cache_max_size")
        store = CheckedStore(folder, MAX_BYTES if limit < 0 else limit)
        self._set(triton_builds, "store", store)
        if not users:
            self._set(compilation_cache, "_cache", store)

    def _set(self, module: Any, name: str, store: CheckedStore) -> None:
        self._undo.callback(setattr, module, name, getattr(module, name))
        setattr(module, name, store)


_INSTALLATION = _Installation()


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    """Inside, what this thread compiles is kept on disk, unless JAX's cache is turned off."""
    seconds = _MIN_SECONDS
    if _setting("compilation_cache_dir"):
        seconds = _setting("persistent_cache_min_compile_time_secs")
    with _INSTALLATION, config.persistent_cache_min_compile_time_secs(seconds):
        yield


def _setting(name: str) -> Any:
    return jax.config.values[f"jax_{name}"]
