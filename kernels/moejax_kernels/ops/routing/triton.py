"""Routing in Triton: a token's logits stay in one warp's registers."""

import functools

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from moejax_kernels import triton_launch
from moejax_kernels.ops.routing import Routing


@triton.jit
def _in_best_groups(
    scores: tl.tensor, expert: tl.tensor, SIZE: tl.constexpr, GROUPS: tl.constexpr,
    KEPT: tl.constexpr, RANK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Whether each expert's group is among the KEPT best; the lower group wins a tie."""
    own = expert // SIZE
    worth = tl.zeros_like(scores)  # The score of each expert's group.
    for group in tl.static_range(GROUPS):
        mine = tl.where(own == group, scores, -float("inf"))
        best = tl.max(mine, 0)
        if RANK == 2:
            first = tl.min(tl.where(mine == best, expert, SIZE * GROUPS), 0)
            best += tl.max(tl.where(expert == first, -float("inf"), mine), 0)
        worth = tl.where(own == group, best, worth)
    ahead = tl.zeros_like(expert)
    for group in tl.static_range(GROUPS):
        rival = tl.max(tl.where(own == group, worth, -float("inf")), 0)
        ahead += ((rival > worth) | ((rival == worth) & (group < own))).to(tl.int32)
    return ahead < KEPT


@triton.jit
def top_experts(
    logits_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    banned_ptr: tl.tensor,
    pinned_ptr: tl.tensor,
    keep_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    E: tl.constexpr,
    TOP: tl.constexpr,
    SCORING: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_RANK: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SCALE: tl.constexpr,
    E_PADDED: tl.constexpr,
    TOP_PADDED: tl.constexpr,
) -> None:
    """A program takes one token, and takes the maximum out TOP times."""
    token = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, E_PADDED)
    logits = tl.load(logits_ptr + token * E + expert, expert < E, -float("inf")).to(tl.float32)
    if SCORING == "softmax":
        scores = tl.exp(logits - tl.max(logits, 0))
        scores /= tl.sum(scores, 0)
    elif SCORING == "sigmoid":
        scores = tl.sigmoid(logits)
    else:
        scores = logits
    merit, biased = logits, scores
    if bias_ptr is not None:
        biased += tl.load(bias_ptr + expert, expert < E, -float("inf"))
        merit = biased
    allowed = expert < E
    if banned_ptr is not None:
        as_bytes = banned_ptr.to(tl.pointer_type(tl.uint8))  # A cast in XLA would be a launch.
        allowed &= tl.load(as_bytes + token * E + expert, expert < E, 1) == 0
        merit = tl.where(allowed, merit, -float("inf"))
        biased = tl.where(allowed, biased, -float("inf"))
    if TOP_GROUPS < GROUPS:
        kept = _in_best_groups(biased, expert, E // GROUPS, GROUPS, TOP_GROUPS, GROUP_RANK)
        merit = tl.where(kept, merit, -float("inf"))

    # Integers in the same order, since a warp finds their maximum in one instruction. NaN has a
    # place in that order, so every place gets an expert whatever the logits are.
    bits = merit.to(tl.int32, bitcast=True)
    order = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    rank = tl.full((E_PADDED,), TOP, tl.int32)
    for place in tl.static_range(TOP):
        order = tl.where((rank == TOP) & (expert < E), order, -(2**31))
        best = order == tl.max(order, 0)
        rank = tl.where(expert == tl.min(tl.where(best, expert, E), 0), place, rank)

    if banned_ptr is not None:  # Too few may be left.
        rank = tl.where(merit == -float("inf"), TOP, rank)
    places = tl.arange(0, TOP_PADDED)[:, None]
    if pinned_ptr is not None:
        pins = tl.load(pinned_ptr + token * TOP + places, places < TOP, -1)
        own = tl.min(tl.where((pins == expert[None, :]) & allowed[None, :], places, TOP), 0)
        rank = tl.where(tl.max(pins) >= 0, own, rank)
    if keep_ptr is not None:
        rank = tl.where(rank < tl.load(keep_ptr + token), rank, TOP)

    chosen = rank < TOP
    if RENORMALIZE:
        scores /= tl.sum(tl.where(chosen, scores, 0.0), 0) + 1e-20
    if banned_ptr is None and (pinned_ptr is None and keep_ptr is None):
        tl.store(ids_ptr + token * TOP + rank, expert, chosen)
        tl.store(weights_ptr + token * TOP + rank, scores * SCALE, chosen)
    else:  # An empty place has no expert to write it.
        mine, at = rank[None, :] == places, token * TOP + places
        ids = tl.max(tl.where(mine, expert[None, :], -1), 1, keep_dims=True)
        weights = tl.sum(tl.where(mine, scores[None, :] * SCALE, 0.0), 1, keep_dims=True)
        tl.store(ids_ptr + at, ids, places < TOP)
        tl.store(weights_ptr + at, weights, places < TOP)


@functools.partial(jax.jit, static_argnames="routing")
def route(
    logits: jax.Array, bias: jax.Array | None, banned: jax.Array | None, pinned: jax.Array | None,
    keep: jax.Array | None, routing: Routing,
) -> tuple[jax.Array, jax.Array]:  # fmt: skip
    """logits and banned [T, E], bias [E], pinned [T, k], keep [T] -> experts and weights [T, k]."""
    tokens, experts = logits.shape
    shape = (tokens, routing.top_k)
    return triton_launch.call(
        top_experts,
        (tokens,),
        logits,
        bias,
        banned,
        pinned,
        keep,
        out=(jax.ShapeDtypeStruct(shape, jnp.int32), jax.ShapeDtypeStruct(shape, jnp.float32)),
        E=experts,
        TOP=routing.top_k,
        SCORING=routing.scoring,
        GROUPS=routing.groups,
        TOP_GROUPS=routing.top_groups,
        GROUP_RANK=routing.group_rank,
        RENORMALIZE=routing.renormalize,
        SCALE=float(routing.scale),
        E_PADDED=triton.next_power_of_2(experts),
        TOP_PADDED=triton.next_power_of_2(routing.top_k),
        num_warps=1,
    )
