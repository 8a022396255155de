"""The expert operation: each token through its chosen experts' MLPs, and the weighted sum."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from moejax_kernels import dispatch, gemm
from moejax_kernels.errors import ArgumentError
from moejax_kernels.gemm.planning import plan_gemm
from moejax_kernels.gemm.tuning import TuningTable
from moejax_kernels.ops.experts import unfused
from moejax_kernels.ops.experts.unfused import Adapter
from moejax_kernels.quantization.formats import Weight, check_weight, fp8_inputs
from moejax_kernels.swiglu import Swiglu


def experts(
    x: jax.Array,
    ids: jax.Array,
    weights: jax.Array,
    gate: Weight,
    up: Weight,
    down: Weight,
    *,
    biases: Sequence[jax.Array] | None = None,
    adapters: Sequence[Adapter | None] | None = None,
    swiglu: Swiglu = Swiglu(),
    weigh_input: bool = False,
    activations: str = "auto",
    backend: str = "auto",
    tuning: TuningTable | None = None,
) -> jax.Array:
    """Computes `sum_j weights[t, j] * down_e(swiglu(gate_e(x[t]), up_e(x[t])))`, `e = ids[t, j]`.

    No token is dropped, and the sum has a fixed order.

    Args:
        x: bfloat16 or float32 [T, H].
        ids: int32 [T, k]. An id outside 0..E-1 marks an empty choice, which adds nothing.
        weights: float32 [T, k].
        gate, up: [E, I, H], quantized or in `x`'s dtype.
        down: [E, H, I], likewise.
        biases: added to the outputs of the three matrices: [E, I], [E, I] and [E, H].
        adapters: for each of the three matrices, None or a low-rank update `(a, b)`, of shapes
            [E, inputs, rank] and [E, rank, outputs]. The GEMMs are then not fused.
        swiglu: the activation; `silu(gate) * up` by default.
        weigh_input: whether a weight multiplies its expert's input, in place of its output.
        activations: as for `linear`; it applies to the inputs of both GEMMs.
        backend: "auto", "mosaic", "triton" or "xla".
        tuning: as for `linear`.

    Returns:
        [T, H] in `x`'s dtype.
    """
    matrices = (gate, up, down)
    _check(x, ids, weights, matrices, biases)
    fp8 = fp8_inputs(matrices, activations)
    if adapters is None:
        tokens, top_k = ids.shape
        choice, plan = plan_gemm(matrices, tokens, top_k, x.dtype, activations, backend, tuning)
        is_bfloat16 = choice.backend == "mosaic" and not all(fp8)
        autodiff = unfused.autodiff_on("triton" if is_bfloat16 else choice.backend)
        kernel = dispatch.kernel(choice, __name__, "experts", x, autodiff)
        options: dict[str, Any] = {"plan": plan} if plan.configs else {}
    else:
        obstacle = None if x.dtype == jnp.bfloat16 else f"it takes bfloat16, not {x.dtype}"
        suits_mosaic = all(fp8) and not gemm.obstacles(x.dtype, matrices, fp8)["mosaic"]
        per_expert = ids.size / gate.shape[0] * suits_mosaic
        choice = dispatch.choose("adapted experts", backend, {"triton": obstacle}, size=per_expert)
        kernel = unfused.experts
        options = {"backend": choice.backend, "adapters": _checked(adapters, matrices)}
    run = functools.partial(
        kernel,
        matrices=matrices,
        biases=(None,) * 3 if biases is None else tuple(biases),
        fp8=fp8,
        swiglu=swiglu,
        **options,
    )
    ids, weights = ids.astype(jnp.int32), weights.astype(jnp.float32)
    if not weigh_input:
        return run(x, ids, weights)
    # Each choice becomes a token of its own.
    rows = (x[:, None] * weights[:, :, None]).astype(x.dtype).reshape(ids.size, -1)
    out = run(rows, ids.reshape(-1, 1), jnp.ones((ids.size, 1), jnp.float32))
    return out.reshape(*ids.shape, -1).sum(1, jnp.float32).astype(x.dtype)


def _checked(adapters: Sequence[Any], matrices: Sequence[Weight]) -> tuple[Adapter | None, ...]:
    if len(adapters) != len(matrices):
        raise ArgumentError(f"adapters are for gate, up and down; got {len(adapters)}")
    checked = tuple(adapter and Adapter(*adapter) for adapter in adapters)
    for adapter, (count, n, k) in zip(checked, (m.shape for m in matrices), strict=True):
        rank = adapter.a.shape[-1] if adapter else 0
        if adapter and (adapter.a.shape, adapter.b.shape) != ((count, k, rank), (count, rank, n)):
            raise ArgumentError(
                f"an adapter must be [{count}, {k}, rank] and [{count}, rank, {n}]; "
                f"got {adapter.a.shape} and {adapter.b.shape}"
            )
    return checked


def _check(
    x: jax.Array, ids: jax.Array, weights: jax.Array, matrices: Sequence[Weight],
    biases: Sequence[jax.Array] | None,
) -> None:  # fmt: skip
    for name, matrix in zip(("gate", "up", "down"), matrices, strict=True):
        check_weight(name, matrix, x.dtype)
    gate, up, down = matrices
    fits = x.ndim == ids.ndim == 2 and len(gate.shape) == 3 and ids.size > 0
    if fits:
        count, width, hidden = gate.shape
        fits = x.shape == (len(ids), hidden) and weights.shape == ids.shape
        fits &= up.shape == gate.shape and down.shape == (count, hidden, width)
    if not fits:
        shapes = ", ".join(str(a.shape) for a in (x, ids, weights, gate, up, down))
        raise ArgumentError(
            "experts takes x [T, H], ids and weights [T, k], gate and up [E, I, H] and "
            f"down [E, H, I]; got {shapes}"
        )
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ArgumentError(f"ids must be integers; got {ids.dtype}")
    wanted = [matrix.shape[:2] for matrix in matrices]
    if biases is not None and [bias.shape for bias in biases] != wanted:
        raise ArgumentError(f"biases must have shapes {wanted}; got {[b.shape for b in biases]}")
