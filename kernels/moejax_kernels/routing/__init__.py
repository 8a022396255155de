"""The routing operation: from router logits to each token's experts and their weights."""

import dataclasses
import importlib

import jax
import jax.numpy as jnp

from moejax_kernels import backends
from moejax_kernels.errors import ArgumentError, check_choice


@dataclasses.dataclass(frozen=True, kw_only=True)
class Routing:
    """A routing rule, from its parts.

    Attributes:
        top_k: experts a token.
        scoring: "softmax" or "sigmoid", which turns logits into scores.
        renormalize: whether the chosen scores are divided by their sum.
        scale: multiplies the weights.
    """

    top_k: int
    scoring: str = "softmax"
    renormalize: bool = True
    scale: float = 1.0

    def __post_init__(self) -> None:
        check_choice("scoring", self.scoring, ("softmax", "sigmoid"))


def route(
    logits: jax.Array, routing: Routing, *, bias: jax.Array | None = None, backend: str = "auto"
) -> tuple[jax.Array, jax.Array]:
    """Chooses each token's experts, in float32.

    Args:
        logits: [T, E].
        routing: the rule.
        bias: float32 [E], added to the scores for the choice alone, never to the weights.
        backend: "auto", "triton" or "xla".

    Returns:
        The experts, int32 [T, top_k], best first and the lower id on a tie, and their weights,
        float32 [T, top_k].
    """
    if logits.ndim != 2 or not 1 <= routing.top_k <= logits.shape[1] or not logits.size:
        raise ArgumentError(
            f"route takes logits [T, E] and 1 <= top_k <= E; got {logits.shape} and {routing.top_k}"
        )
    if bias is not None and (bias.shape, bias.dtype) != (logits.shape[1:], jnp.float32):
        raise ArgumentError(
            f"bias must be float32 of shape {logits.shape[1:]}; got {bias.dtype} {bias.shape}"
        )
    name = choose(backend).backend
    return importlib.import_module(f"{__name__}.{name}").route(logits, bias, routing)


def choose(backend: str) -> backends.Choice:
    """The backend that `route` uses."""
    return backends.choose("routing", backend, {"triton": None, "xla": None}, "one launch, no sort")
