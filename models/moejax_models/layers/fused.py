"""Fused versions of the layers' steps. This is the only code that reads another module's weights.

At batch 1, a launch costs as much as reading 6 MB, so these do in one or two launches what the
plain code does in many. Each is used only if its modules are moejax's own, and no point inside it
is recorded or edited.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from moejax_kernels.gemm.xla import as_dense
from moejax_kernels.ops import add_norm as add_norm_op
from moejax_kernels.ops.linear import ColumnSlice
from moejax_kernels.ops.qk_rope import HeadGroup, qk_rope
from moejax_kernels.quantization.formats import QuantizedArray, Weight, block_of, format_of
from moejax_models.cache import LayerCache, with_scales
from moejax_models.context import KernelOptions, Step
from moejax_models.layers.linear import Linear, project_together, weight_and_bias
from moejax_models.layers.lora import has_adapter
from moejax_models.layers.norm import Residual, RMSNorm
from moejax_models.layers.rope import rope_angles
from moejax_models.user_code import has_user_code

Method = TypeVar("Method", bound=Callable[..., Any])
_QKV_POINTS = "attention.q", "attention.k", "attention.v", "attention.latent"


def fused_as(fused: Callable[..., Any]) -> Callable[[Method], Method]:
    """Marks the method that projects an attention's input as having a fused version."""

    def decorate(plain: Any) -> Any:
        @functools.wraps(plain)
        def run(attention: Any, x: jax.Array, cache: LayerCache, step: Step) -> Any:
            is_plain = not _is_stock(attention) or step.point.watches(*_QKV_POINTS)
            is_plain = is_plain or len(_norm_settings(attention)) > 1
            return (plain if is_plain else fused)(attention, x, cache, step)

        return run

    return decorate


def project(x: jax.Array, *layers: Any) -> list[jax.Array]:
    """Returns `layer(x)` for each of the layers."""
    return [output.take() for output in project_columns(x, *layers)]


def project_columns(x: jax.Array, *layers: Any) -> list[ColumnSlice]:
    """`project`, for a kernel that can read each result where it lies."""
    if all(type(layer) is Linear for layer in layers):
        return project_together(x, layers)
    return [ColumnSlice(out, 0, out.shape[1]) for out in (layer(x) for layer in layers)]


def matrices_of(layer: Any, heads: int, inputs: int, x: jax.Array) -> tuple[jax.Array, Weight]:
    """Returns `x`, and a projection to absorb into it, as matrices [heads, outputs, inputs].

    A user's module is applied to the identity. If it is not linear, it has no such matrix, and the
    result is NaN, which the engine reports.
    """
    if type(layer) is not Linear:
        identity = jnp.eye(inputs, dtype=x.dtype)
        matrix = layer(identity)
        is_linear = jnp.allclose(layer(-2 * identity), -2 * matrix)
        return x, jnp.where(is_linear, matrix.T, jnp.nan).reshape(heads, -1, inputs)
    # The barrier keeps XLA from dequantizing the weight once, outside the decode loop.
    x, weight = lax.optimization_barrier((x, layer.weight.get_value()))
    if format_of(weight) != "fp8-block" or weight.shape[0] // heads % block_of(weight)[0]:
        return x, as_dense(weight).reshape(heads, -1, inputs)
    values, scales = (a.reshape(heads, -1, a.shape[1]) for a in (weight.values, weight.scales))
    return x, QuantizedArray(values, scales, weight.format, weight.block)


def add_norm(
    residual: Residual, norm: Any, options: KernelOptions, router: Any = None
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """Returns `x = residual.sum()` and `norm(x)`, and the `router`'s logits if they were fused."""
    if type(norm) is not RMSNorm:
        return (x := residual.sum()), norm(x), None
    return add_norm_op.add_norm(
        residual.x,
        residual.terms,
        norm.weight.get_value(),
        scale=residual.scale,
        eps=norm.eps,
        offset=norm.offset,
        router=weight_and_bias(router) if _is_stock(router) else None,
        backend=options.norm,
    )


def qkv(attention: Any, x: jax.Array, cache: LayerCache, step: Step) -> tuple[Any, LayerCache]:
    """The fused `GroupedQueryAttention.qkv`."""
    outputs = project_together(x, [attention.q, attention.k, attention.v])
    config = attention.config
    if config.qk_norm_across_heads or config.clip:  # The kernel takes one head at a time.
        ready = (a.reshape(len(x), -1) for a in attention.normalize(*(o.take() for o in outputs)))
        q, k, v = _head_groups(
            None, [ColumnSlice(a, 0, a.shape[1]) for a in ready], config.head_dim
        )
    else:
        q, k, v = _head_groups(attention, outputs, config.head_dim)
    (query,), cache = _finish(attention, [q], [k, v], cache, step)
    return query, cache


def qkv_and_index(attention: Any, x: jax.Array, cache: LayerCache, step: Step) -> Any:
    """The fused `BlockSparseAttention.qkv_and_index`."""
    config, indexer = attention.config, attention.indexer
    outputs = project_together(x, [attention.q, attention.k, attention.v, indexer.q, indexer.k])
    q, k, v = _head_groups(attention, outputs[:3], config.head_dim)
    index_q, index_k = _head_groups(indexer, outputs[3:], config.index_dim)
    queries, cache = _finish(attention, [q, index_q], [k, v, index_k], cache, step)
    return *queries, cache


def compress(attention: Any, x: jax.Array, cache: LayerCache, step: Step) -> tuple[Any, LayerCache]:
    """The fused `LatentAttention.compress`."""
    rank, has_low_rank_queries = attention.config.rank, attention.config.query_rank
    first = attention.q_down if has_low_rank_queries else attention.q
    q, both = project_together(x, [first, attention.kv_down])
    latent = ColumnSlice(both.array, both.start, rank)
    key = ColumnSlice(both.array, both.start + rank, both.size - rank)
    cached = [
        HeadGroup(key, key.size, rope=True),
        HeadGroup(latent, rank, _weight(attention, "kv")),
    ]
    queries = [HeadGroup(q, q.size, _weight(attention, "q"))] if has_low_rank_queries else []
    normed, cache = _finish(attention, queries, cached, cache, step)
    return normed[0][:, 0] if normed else q.take(), cache


def _is_stock(module: Any) -> bool:
    """Whether a module computes with its own weights and nothing else."""
    return not has_user_code(module) and not has_adapter(module)


def _head_groups(module: Any, outputs: Sequence[ColumnSlice], width: int) -> list[HeadGroup]:
    """The outputs of q, k and perhaps v, with the norm and RoPE that each of them gets."""
    named = zip("qkv", outputs, strict=False)
    return [HeadGroup(out, width, _weight(module, name), rope=name != "v") for name, out in named]


def _finish(
    attention: Any, queries: list[HeadGroup], cached: list[HeadGroup], cache: LayerCache, step: Step
) -> tuple[list[jax.Array], LayerCache]:
    """Norms and rotates all groups in one launch, and writes keys, values and any index keys."""
    kv = with_scales(cache.kv, attention.cache_scales.get_value())
    scales = [None] * 3 if kv.scales is None else [*kv.scales, None]
    targets = zip(cached, (kv.keys, kv.values, cache.index_keys), scales, strict=False)
    groups = [dataclasses.replace(group, pages=pages, scale=s) for group, pages, s in targets]
    ((eps, offset),) = _norm_settings(attention) or {(0.0, 0.0)}
    angles, backend = rope_angles(step.positions, attention.config.rope), attention.options.norm
    outputs = qk_rope(queries + groups, angles, step.batch, eps=eps, offset=offset, backend=backend)
    keys, values, *index_keys = outputs[len(queries) :]
    kv = dataclasses.replace(kv, keys=keys, values=values)
    return outputs[: len(queries)], LayerCache(kv, *index_keys)


def _weight(module: Any, name: str) -> jax.Array | None:
    """The weight of a module's `q_norm`, `k_norm` or `kv_norm`, if it has that norm."""
    norm = getattr(module, f"{name}_norm", None)
    return None if norm is None else norm.weight.get_value()


def _norm_settings(attention: Any) -> set[tuple[float, float]]:
    """The distinct (eps, offset) of a module's norms. One launch can apply only one."""
    return {(m.eps, m.offset) for _, m in nnx.iter_modules(attention) if isinstance(m, RMSNorm)}
