"""Keeps lowered programs in JAX's compilation cache.

JAX finds a compiled program by its lowered form, and lowering is where Triton and Mosaic build
their kernels, so a warm start would still build them all. This finds the lowered form by the traced
one, which shows every change to a model or to the code that runs it.
"""

import functools
import hashlib
import re
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend import core

import moejax_kernels
from moejax import files, software

_TRITON_CALL = jax.export.DisabledSafetyCheck.custom_call("triton_kernel_call_ffi")


def cache_folder() -> Path | None:
    """JAX's, if it is a local one and programs are slow to lower."""
    name, enabled = (
        jax.config.values[f"jax_{key}"]
        for key in ("compilation_cache_dir", "enable_compilation_cache")
    )
    usable = name and enabled and "://" not in name and jax.default_backend() == "gpu"
    return Path(name) if usable else None


def call(folder: Path, function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, inside `jax.jit`."""
    traced, like = jax.make_jaxpr(function, return_shape=True)(*args)
    run, arrays = core.jaxpr_as_fun(traced), jax.tree.leaves(args)
    digest = hashlib.sha256(_surroundings() + _digest(traced, {}))
    path = folder / f"moejax-{digest.hexdigest()}"
    if not path.exists():
        _store(path, run, traced.in_avals)
    if path.exists():  # The first run reads it back too, so that it compiles what later ones do.
        run = jax.export.deserialize(bytearray(path.read_bytes())).call
    return jax.tree.unflatten(jax.tree.structure(like), run(*arrays))


def _store(path: Path, run: Callable[..., Any], inputs: Any) -> None:
    shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in inputs]
    export = jax.export.export(jax.jit(lambda *a: run(*a)), disabled_checks=[_TRITON_CALL])
    try:
        program = export(*shapes).serialize()
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path, uuid.uuid4().hex) as file:
            file.write(program)
    except (OSError, ValueError, NotImplementedError) as error:  # Such as for a user's callback.
        warnings.warn(f"a program is not kept for later runs: {error!s:.200}", stacklevel=2)


def _surroundings() -> bytes:
    """What lowering depends on besides the traced program."""
    settings = {k: v for k, v in jax.config.values.items() if not re.search("cache|log", k)}
    return repr(
        (_software(), jax.local_devices()[0].device_kind, sorted(settings.items()))
    ).encode()


@functools.cache
def _software() -> tuple[dict[str, str], str]:
    sources = sorted(Path(moejax_kernels.__file__).parent.rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources))
    return software.versions(), digest.hexdigest()


def _digest(value: Any, known: dict[int, bytes]) -> bytes:
    """Of a jaxpr or a parameter in one. `known` has those of the jaxprs that were met, by `id`."""
    if isinstance(value, core.ClosedJaxpr | core.Jaxpr):
        if id(value) not in known:
            parts = b"".join(_digest(part, known) for part in _parts(value))
            known[id(value)] = hashlib.sha256(parts).digest()
        return known[id(value)]
    if isinstance(value, Mapping):
        return _digest(sorted(value.items(), key=lambda item: str(item[0])), known)
    if isinstance(value, tuple | list):
        return b"(" + b",".join(_digest(item, known) for item in value) + b")"
    if isinstance(value, np.ndarray | jax.Array):
        return f"{value.dtype}{value.shape}".encode() + np.asarray(value).tobytes()
    text = getattr(value, "cache_key", None) or repr(value)  # A Triton kernel's covers its source.
    return re.sub(r" at 0x\w+", "", str(text)).encode()


def _parts(jaxpr: Any) -> Iterator[Any]:
    numbers: dict[Any, int] = {}

    def named(variables: Any) -> list[Any]:
        return [
            (
                _numbers(v.val)
                if isinstance(v, core.Literal)
                else numbers.setdefault(v, len(numbers)),
                str(v.aval),
            )
            for v in variables
        ]

    yield [_numbers(constant) for constant in getattr(jaxpr, "consts", ())]
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    yield named([*jaxpr.constvars, *jaxpr.invars])
    for equation in jaxpr.eqns:
        yield equation.primitive.name, equation.params, named([*equation.invars, *equation.outvars])
    yield named(jaxpr.outvars)


def _numbers(constant: Any) -> np.ndarray | None:
    if isinstance(constant, jax.core.Tracer):  # A kernel gets these as operands.
        return None
    if isinstance(constant, jax.Array) and jax.dtypes.issubdtype(
        constant.dtype, jax.dtypes.prng_key
    ):
        with jax.ensure_compile_time_eval():
            constant = jax.random.key_data(constant)
    return np.asarray(constant)
