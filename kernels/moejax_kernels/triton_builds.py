"""Keeps Triton's builds between processes.

JAX finds a compiled program by its lowered form, and lowering is where jax-triton builds the
kernels, so a warm start would build them all again. A build is found by all that it is made from:
the kernel's IR, Triton's options and version, and the target.
"""

import dataclasses
import hashlib
import json
from typing import Any, Protocol


class Store(Protocol):
    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, value: bytes) -> None: ...


store: Store | None = None  # Where builds are kept. The caller sets it, as kernels open no files.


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
