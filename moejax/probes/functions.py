"""Users' functions of one token, traced so that all that they close over is a program's input."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from moejax.utils.fingerprint import fingerprint
from moejax_kernels.errors import ArgumentError, MoejaxError, brief
from moejax_kernels.powers import previous_power_of_2

_ROW_BUDGET = 2**27  # The bytes that a function may take for the rows that it runs on at once.
_ADVICE: dict[type, str] = {
    jax.errors.TracerBoolConversionError: "use jnp.where in place of if, and & in place of and",
    jax.errors.TracerArrayConversionError: (
        "use jax.numpy in place of NumPy, and pass a NumPy array through jnp.asarray before a "
        "token's value indexes it"
    ),
}


class Token(NamedTuple):
    """The token whose value a function is given. Each field is a scalar.

    Attributes:
        position: int32, counted from the first token of the prompt.
        id: int32.
        generated: False in the prompt, and True in what was generated or is being scored.
    """

    position: Any
    id: Any
    generated: Any


_TOKEN = Token(*(jax.ShapeDtypeStruct((), dtype) for dtype in (jnp.int32, jnp.int32, jnp.bool_)))


@dataclasses.dataclass(frozen=True)
class TokenFunction:
    """What a function computes, without the constants that it closed over.

    Two of these are equal if they compute the same from the same constants, so as a static argument
    they find the same compiled program.

    Attributes:
        result: the shapes and dtypes of its result, as a pytree.
    """

    digest: bytes
    jaxpr: core.ClosedJaxpr = dataclasses.field(compare=False, repr=False)
    result: Any = dataclasses.field(compare=False, repr=False)

    def __call__(self, constants: Sequence[Any], value: Any, token: Token) -> list[jax.Array]:
        """Returns the arrays of the function's result, in the order of its pytree."""
        return core.jaxpr_as_fun(self.jaxpr)(*constants, *jax.tree.leaves((value, token)))


def trace_function(
    function: Callable[[Any, Token], Any], value: Any, what: str
) -> tuple[TokenFunction, list[Any]]:
    """Traces `function` on an abstract `value`. Returns it, and the constants that it holds now.

    Errors call the function `what`.
    """

    def run(value: Any, token: Token) -> Any:  # JAX reuses no trace of this new function.
        # What does not depend on the token, such as `clean[7]`, is computed here, into a constant.
        with jax.ensure_compile_time_eval():
            return function(value, token)

    try:
        traced, result = jax.make_jaxpr(run, return_shape=True)(value, _TOKEN)
    except MoejaxError:
        raise
    except Exception as error:
        cause = _ADVICE.get(type(error)) or brief(error)
        raise ArgumentError(f"{what} failed with {type(error).__name__}: {cause}") from error
    jaxpr, constants = _without_constants(traced)
    return TokenFunction(fingerprint(jaxpr), jaxpr, result), constants


def _without_constants(traced: core.ClosedJaxpr) -> tuple[core.ClosedJaxpr, list[Any]]:
    """Makes a jaxpr's constants its first inputs, with its literals, such as a Python index."""
    jaxpr = traced.jaxpr
    variables, constants = list(jaxpr.constvars), list(traced.consts)

    def as_variable(atom: Any) -> Any:
        if not isinstance(atom, core.Literal):
            return atom
        aval: Any = atom.aval
        variables.append(core.Var(aval))
        constants.append(np.asarray(atom.val, aval.dtype))
        return variables[-1]

    equations = [one.replace(invars=list(map(as_variable, one.invars))) for one in jaxpr.eqns]
    results = list(map(as_variable, jaxpr.outvars))
    debug_info = jaxpr.debug_info._replace(arg_names=None)
    inputs = [*variables, *jaxpr.invars]
    opened = core.Jaxpr((), inputs, results, equations, jaxpr.effects, debug_info)
    return core.ClosedJaxpr(opened, ()), constants


def as_input(constant: Any) -> jax.Array:
    """A constant as an array that is committed to no device, so that any mesh can take it."""
    if isinstance(constant, jax.Array) and not constant.committed:
        return constant
    return jax.device_put(jax.device_get(constant))


def rows_at_once(bytes_per_row: int) -> int:
    """How many rows a function runs on together: a power of two, so that it divides a chunk."""
    return previous_power_of_2(_ROW_BUDGET // max(bytes_per_row, 1))
