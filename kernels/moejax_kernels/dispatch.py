"""The one policy that picks a backend for every operation, and the record of what it picked.

An operation reports what keeps each backend from taking its arguments, and how large the work is.
For attention, that size is the batch's `max_query_len`, which states the phase: 1 in decode, a few
in the verification of a draft, and the whole chunk in prefill.
"""

import contextlib
import contextvars
import dataclasses
import importlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from moejax_kernels import devices, requirements
from moejax_kernels.errors import BackendError, check_choice
from moejax_kernels.gradients import Function, differentiable

BACKENDS = ("auto", "mosaic", "triton", "xla")
ASKED_FOR = "asked for"  # The reason that is given for a backend that the caller named.
PREFILL_QUERY_LEN = 128  # From this many queries in a sequence, sparse attention goes by block.

Obstacles = Mapping[str, str | None]  # For each backend, what keeps it from running, or None.


class Ranking(NamedTuple):
    """Backends, best first, and the reason for that order. It applies to work of `max_size`."""

    backends: tuple[str, ...]
    reason: str
    max_size: float = math.inf


_SMALL = "triton", "xla", "mosaic"
_LARGE = "mosaic", "triton", "xla"
_TRITON = "triton", "xla"
_TRITON_FIRST = "triton", "mosaic", "xla"
_POLICY = {
    # One Triton tile holds 64 rows.
    "linear": [Ranking(_SMALL, "at most 64 rows", 64), Ranking(_LARGE, "over 64 rows")],
    "unquantized linear": [Ranking(("xla", "mosaic", "triton"), "cuBLAS is fastest")],
    # Above a mean of 12 rows, many experts overflow Triton's tile of 16.
    "experts": [
        Ranking(_SMALL, "at most 12 rows per expert", 12),
        Ranking(_LARGE, "over 12 rows per expert"),
    ],
    # From 256 queries in a sequence, scoring is bound by compute.
    "block scoring": [
        Ranking(_SMALL, "few queries share a key", 255),
        Ranking(_LARGE, "many queries share a key"),
    ],
    "sparse attention": [
        Ranking(_SMALL, "few queries share a block", PREFILL_QUERY_LEN - 1),
        Ranking(_LARGE, "many queries share a block"),
    ],
    # The size is the rows per expert, or 0 if Mosaic does not cover the call.
    "adapted experts": [
        Ranking(_TRITON, "it needs no loop over the tiles", 0),
        Ranking(_TRITON_FIRST, "at most 32 rows per expert", 32),
        Ranking(_LARGE, "it dequantizes no weight"),
    ],
    "top blocks": [Ranking(_TRITON, "it needs no sort")],
    "token scoring": [Ranking(_TRITON, "it sums the heads in registers")],
    "top tokens": [Ranking(_TRITON, "it needs no sort")],
    # The size is as for latent attention.
    "sparse latent attention": [
        Ranking(_TRITON, "it reads the chosen tokens in place", 0),
        Ranking(_LARGE, "many heads share a latent"),
    ],
    "routing": [Ranking(_TRITON, "it needs one launch and no sort")],
    "convolution": [Ranking(_TRITON, "it needs fewer launches")],
    "delta rule": [Ranking(_TRITON, "it keeps the memory in registers")],
    "norm": [Ranking(_TRITON, "it needs fewer launches")],
    # The size is a sequence's queries times the heads, or 0 if Mosaic does not cover the call.
    # Triton can split the keys over the cores, and Mosaic needs 128 rows for each core.
    "attention": [
        Ranking(_TRITON, "it reads the pages in place", 0),
        Ranking(_TRITON_FIRST, "few queries share a key", 2**14 - 1),
        Ranking(_LARGE, "many queries share a key"),
    ],
    # The size is the number of heads, or 0 if Mosaic does not cover the call.
    "latent attention": [
        Ranking(_TRITON, "it reads the pages in place", 0),
        Ranking(_LARGE, "many heads share a latent"),
    ],
    # The size is the number of tokens, or 0 if Triton does not cover the weights.
    "absorption": [
        Ranking(("xla",), "Triton's kernel is for other weights", 0),
        Ranking(_TRITON, "it reads the FP8 weights in place", 64),
        Ranking(("xla",), "many tokens share the dequantized weights"),
    ],
    "latent prefill": [
        Ranking(_TRITON_FIRST, "few queries share a key", 511),
        Ranking(_LARGE, "expanded keys take a third of the arithmetic"),
    ],
}


@dataclasses.dataclass(frozen=True)
class Choice:
    """The backend that runs one call of an operation, and the reason for it.

    Attributes:
        weights: for a GEMM, the shape and format of each weight, such as "512x2048 fp8-block".
        problem: for a GEMM, the `GemmProblem` by which tuning tables know it.
    """

    operation: str
    backend: str
    reason: str
    obstacles: Obstacles
    weights: tuple[str, ...] = ()
    problem: Any = None


@dataclasses.dataclass(eq=False)
class _Record:
    dry_run: bool
    choices: list[Choice] = dataclasses.field(default_factory=list)


_RECORD = contextvars.ContextVar[_Record | None]("record", default=None)
_TRACE_KEY = jax.make_user_context(None)  # JAX reuses a trace only under the same value of this.


@contextlib.contextmanager
def recording(*, dry_run: bool = False) -> Iterator[list[Choice]]:
    """Yields a list that collects the choice for every operation that is traced in the block.

    A `dry_run` builds no kernel, and operations return zeros. It is for tracing abstract arrays.
    Dry runs share traces with one another, so they must not call operations under `jax.jit`.
    """
    record = _Record(dry_run)
    token = _RECORD.set(record)
    try:
        with _TRACE_KEY("dry run" if dry_run else record):
            yield record.choices
    finally:
        _RECORD.reset(token)


def is_dry_run() -> bool:
    record = _RECORD.get()
    return record is not None and record.dry_run


def rank(operation: str, size: float = 0) -> Ranking:
    """The policy's order of backends for work of this size."""
    return next(ranking for ranking in _POLICY[operation] if size <= ranking.max_size)


def choose(
    operation: str, requested: str, obstacles: Obstacles | None = None, *,
    rankings: Sequence[Ranking] = (), size: float = 0, **details: Any,
) -> Choice:  # fmt: skip
    """Picks the backend for one call, and raises if the requested one cannot run it.

    Args:
        operation: the operation's name in the policy.
        requested: "auto" or a backend. A backend that lacks this operation means "auto".
        obstacles: what keeps any of the backends from taking these arguments.
        rankings: if given, these replace the policy's own, and the first one counts most.
        size: the size of the work, in the unit of the operation's policy.
        details: further fields of the `Choice`.
    """
    check_choice("backend", requested, BACKENDS)
    rankings = rankings or [rank(operation, size)]
    found = {
        backend: devices.machine_obstacle(backend) or (obstacles or {}).get(backend)
        for ranking in rankings
        for backend in ranking.backends
    }
    if found.get(requested):
        raise BackendError(f"{requested} cannot run {operation}: {found[requested]}")
    if requested in found:
        backend, reason = requested, ASKED_FOR
    else:
        reason = rankings[0].reason
        for backend, obstacle in found.items():  # xla is always among them, and has no obstacle.
            if obstacle is None:
                break
            reason = f"not {backend}: {obstacle}"
    if backend != "xla":
        requirements.check_versions()
    choice = Choice(operation, backend, reason, found, **details)
    if record := _RECORD.get():
        record.choices.append(choice)
    return choice


def kernel(
    choice: Choice, package: str, name: str, result: Any, autodiff: Function | None = None, *,
    has_backward: bool = False,
) -> Function:  # fmt: skip
    """The function `name` in the chosen backend's module of `package`, which is imported only now.

    Args:
        result: in a dry run, the function returns zeros in these shapes.
        autodiff: the version that JAX differentiates, if it is not that of the `xla` module.
        has_backward: whether the `triton` module's `backward` can serve the GPU's backends.
    """
    if is_dry_run():
        return lambda *args, **kwargs: jax.tree.map(jnp.zeros_like, result)

    def find(backend: str, name: str) -> Function:
        return getattr(importlib.import_module(f"{package}.{backend}"), name)

    function = find(choice.backend, name)
    if choice.backend == "xla":
        return differentiable(function, autodiff, has_vmap=True) if autodiff else function
    backward = find("triton", "backward") if has_backward else None
    return differentiable(function, autodiff or find("xla", name), backward)
