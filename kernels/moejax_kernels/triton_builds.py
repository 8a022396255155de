"""Builds Triton's kernels side by side, and keeps the builds between processes.

JAX finds a compiled program by its lowered form, and lowering is where jax-triton builds the
kernels, so a warm start would build them all again. A build is found by all that it is made from:
the kernel's IR, Triton's options and version, and the target.
"""

import concurrent.futures
import contextlib
import contextvars
import dataclasses
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import jax


class Store(Protocol):
    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, value: bytes) -> None: ...


store: Store | None = None  # Where builds are kept. The caller sets it, as kernels open no files.
_POOL = contextvars.ContextVar[concurrent.futures.Executor | None]("pool", default=None)


@contextlib.contextmanager
def in_parallel() -> Iterator[None]:
    """Inside, tracing a kernel starts to build it in another thread. The block waits for them all.

    Lowering would build one after another. It now finds them in jax-triton's own cache.
    """
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count(), "moejax-triton") as pool:
        token = _POOL.set(pool)
        try:
            yield
        finally:
            _POOL.reset(token)


def start_building(launch: Callable[..., Any], *arguments: Any) -> None:
    """Inside `in_parallel`, lowers `launch(*arguments)`. Any failure recurs in the real one."""
    if pool := _POOL.get():
        abstract = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), arguments)
        pool.submit(lambda: jax.jit(launch).trace(*abstract).lower(lowering_platforms=("cuda",)))


def keep_builds() -> None:
    """Wraps jax-triton's step from IR to PTX, which has no hook, so that it uses `store`."""
    import jax_triton
    import triton
    from jax_triton import triton_lib
    from triton._C.libtriton import get_cache_invalidating_env_vars

    build = triton_lib.compile_ttir_inplace

    def build_or_read(ir: Any, backend: Any, options: Any, target: Any) -> Any:
        if (own := store) is None:
            return build(ir, backend, options, target)
        versions = triton.__version__, jax_triton.__version__, backend.hash()
        settings = options.hash(), target, sorted(get_cache_invalidating_env_vars().items())
        key = "triton-" + hashlib.sha256(repr((str(ir), versions, settings)).encode()).hexdigest()
        if kept := own.get(key):
            return triton_lib.CompilationResult(**json.loads(kept))
        result = build(ir, backend, options, target)
        # The intermediate forms are large, and are only ever printed.
        own.put(key, json.dumps(dataclasses.asdict(result) | {"ttgir": "", "llir": ""}).encode())
        return result

    triton_lib.compile_ttir_inplace = build_or_read
