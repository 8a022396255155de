"""A compiled function of a model, which says on stderr when it is slow to compile."""

import contextlib
import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

from moejax.engine.runner import compile_cache, spmd
from moejax.engine.runner.flat_model import FlatModel, UserCode
from moejax.utils import progress
from moejax.utils.fingerprint import fingerprint
from moejax_kernels import mosaic_builds, triton_builds
from moejax_models.user_code import writes_refused

Describe = Callable[..., str]  # Names a program, given its arguments by name.
OnTrace = Callable[["Program", str, jax.stages.Traced], object]
_COMPILERS = ThreadPoolExecutor(8, "moejax-compiler")  # XLA compiles without Python's lock.


class _Thread(threading.local):
    """What the programs that one thread calls report to."""

    notice: progress.Notice | None = None
    on_trace: OnTrace | None = None


_THREAD = _Thread()


@dataclasses.dataclass(frozen=True, eq=False)
class _Compiling:
    """A program that XLA is compiling in another thread."""

    name: str
    jaxpr: Any
    done: Future[Any]
    notice: progress.Notice


class Program:
    """Compiles `function`, which gets a module for each `FlatModel`. Those come first.

    An argument named `cache` is donated, and the new cache must be the first result.

    Attributes:
        jitted: the function under `jax.jit`, for inspecting how it is traced or lowered.
    """

    def __init__(
        self, function: Callable[..., Any], describe: Describe, options: Mapping[str, Any] | None
    ) -> None:
        self._function, self._describe, self._compiling = function, describe, list[_Compiling]()
        self._names = list(inspect.signature(function).parameters)
        self._has_cache = "cache" in self._names

        @functools.wraps(function)
        def run(*args: Any) -> Any:
            if _THREAD.notice:  # JAX runs this only to trace it, so a compilation follows.
                _THREAD.notice.start(f"Compiling {self._name(args)}...")
            with triton_builds.in_parallel():
                cache, results = self._on_all_devices(*args)
            return (cache, *results) if self._has_cache else results

        donated = ["cache"] if self._has_cache else []
        self.jitted = jax.jit(run, donate_argnames=donated, compiler_options=dict(options or {}))

    def __call__(self, *args: Any) -> Any:
        _THREAD.notice = notice = progress.Notice()
        try:
            args = self._with_fingerprint(*args)
            if _THREAD.on_trace:
                traced = self.jitted.trace(*args)
                _THREAD.on_trace(self, self._name(args), traced)
                return traced.out_info
            if self._compiling:
                self._wait_for(self._name(args))
            with mosaic_builds.reported_to(_start_compiling_kernel):
                return self.jitted(*args)
        finally:
            _THREAD.notice = None
            notice.stop()

    def start_compiling(self, name: str, traced: jax.stages.Traced) -> None:
        """Lowers a trace of this program, and compiles it in another thread."""
        if all(traced.jaxpr is not one.jaxpr for one in self._compiling):
            with mosaic_builds.reported_to(_start_compiling_kernel):
                done = _COMPILERS.submit(compile_cache.enabled()(traced.lower().compile))
            notice = _THREAD.notice or progress.Notice()
            self._compiling.append(new := _Compiling(name, traced.jaxpr, done, notice))
            done.add_done_callback(lambda _: self._compiling.remove(new))

    def _wait_for(self, name: str) -> None:
        """If another thread fails to compile the program, so will this one, which then says why."""
        for one in [one for one in list(self._compiling) if one.name == name]:
            with one.notice.waiting():
                one.done.exception()

    def _name(self, args: Any) -> str:
        return self._describe(**dict(zip(self._names, args, strict=False)))

    def _with_fingerprint(self, model: Any, *args: Any) -> tuple[Any, ...]:
        """Traces a user's code anew, once in each call of the model, to see what it computes."""
        if not isinstance(model, FlatModel) or not isinstance(model.user_code, UserCode):
            return model, *args
        arrays, structure = jax.tree.flatten((model, args))
        key, known = (self, structure, tuple(map(jax.typeof, arrays))), model.user_code.fingerprints
        if key not in known:
            # JAX keeps a trace for as long as the function lives, so this is a new one.
            traced = jax.make_jaxpr(lambda *a: self._on_all_devices(*a))(model, *args)
            known[key] = fingerprint(traced)
        return dataclasses.replace(model, user_code=known[key]), *args

    def _on_all_devices(self, *args: Any) -> tuple[Any, Any]:
        """The new cache, if any, and the other results."""
        model = args[0] if isinstance(args[0], FlatModel) else None

        def on_one_device(*args: Any) -> tuple[Any, Any]:
            built = [arg.build() if isinstance(arg, FlatModel) else arg for arg in args]
            checked = model and model.user_code
            with writes_refused(built[0], self._names[0]) if checked else contextlib.nullcontext():
                results = self._function(*built)
            return (results[0], results[1:]) if self._has_cache else ((), results)

        if model is None or model.mesh is None:
            return on_one_device(*args)
        named = zip(self._names, args, strict=False)
        specs = [spmd.PER_DEVICE if name == "cache" else spmd.spec_of(arg) for name, arg in named]
        results = spmd.PER_DEVICE, spmd.REPLICATED
        return spmd.on_mesh(model.mesh, on_one_device, specs, results)(*args)


def _start_compiling_kernel(trace: Callable[[], jax.stages.Traced]) -> None:
    """Compiles one Mosaic kernel in another thread.

    A failure is ignored, since the program that holds the kernel compiles it again, and says why.
    """
    if jax.process_count() == 1:  # The processes of a mesh must compile in the same order.
        _COMPILERS.submit(compile_cache.enabled()(lambda: trace().lower().compile()))


def program(
    describe: Describe, options: Mapping[str, Any] | None = None
) -> Callable[[Callable[..., Any]], Program]:
    """A decorator that makes a `Program`, with XLA's compiler `options`."""
    return lambda function: Program(function, describe, options)


@contextlib.contextmanager
def only_traced(on_trace: OnTrace) -> Iterator[None]:
    """Inside, programs do not run. They report their traces, and return abstract arrays."""
    _THREAD.on_trace = on_trace
    try:
        yield
    finally:
        _THREAD.on_trace = None
