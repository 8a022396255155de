"""The gated delta net: a recurrent layer whose memory of a sequence has a fixed size."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from moejax_kernels import causal_conv, gated_delta_rule
from moejax_kernels.errors import ArgumentError
from moejax_kernels.ops.add_norm.xla import router_logits
from moejax_kernels.ops.delta_rule.operands import CHUNK
from moejax_models.cache import RecurrentState
from moejax_models.config import AttentionConfig, HeadAxis, ModelConfig
from moejax_models.context import Step
from moejax_models.layers import fused
from moejax_models.layers.heads import head_point
from moejax_models.layers.linear import Linear, RowParallelLinear
from moejax_models.layers.norm import RMSNorm
from moejax_models.layers.scope import Scope, local_size

# Up to here the gates are plain sums, which XLA fuses. As GEMMs they would take five launches.
_MAX_SUMMED_TOKENS = 8


class HeadGate(nnx.Module):
    """Projects one number for each head. It is never quantized."""

    def __init__(self, scope: Scope, hidden: int, heads: int) -> None:
        self.weight = scope.param("head gate", heads, hidden)

    def __call__(self, x: jax.Array) -> jax.Array:
        """[T, hidden] -> float32 [T, heads]."""
        weight = self.weight.get_value()
        if len(x) > _MAX_SUMMED_TOKENS:
            return router_logits(x, weight, None)
        return (x[:, None].astype(jnp.float32) * weight).sum(2)


class GatedDeltaNet(nnx.Module):
    def __init__(self, scope: Scope, config: "DeltaNetConfig", model: ModelConfig) -> None:
        hidden, (keys, _, values) = model.hidden_size, config.channels
        self.config, self.options = config, scope.options
        self.q = Linear(scope / "q", hidden, keys)
        self.k = Linear(scope / "k", hidden, keys)
        self.v = Linear(scope / "v", hidden, values)
        self.output_gate = Linear(scope / "output_gate", hidden, values)
        self.q_conv = (scope / "q_conv").param("convolution", keys, config.conv_width)
        self.k_conv = (scope / "k_conv").param("convolution", keys, config.conv_width)
        self.v_conv = (scope / "v_conv").param("convolution", values, config.conv_width)
        self.beta = HeadGate(scope / "beta", hidden, config.heads)
        self.time_step = HeadGate(scope / "time_step", hidden, config.heads)
        self.time_step_bias = (scope / "time_step_bias").param("decay", config.heads)
        self.log_rate = (scope / "log_rate").param("decay", config.heads)
        # This norm multiplies by its weight itself, whatever the model's other norms add to theirs.
        plain_norms = dataclasses.replace(model, norm_offset=0.0)
        self.output_norm = RMSNorm(scope / "output_norm", config.value_dim, plain_norms)
        self.o = RowParallelLinear(scope / "o", values, hidden)
        self.local_config = dataclasses.replace(
            config,
            heads=local_size(self.v.weight, 0) // config.value_dim,
            key_heads=local_size(self.k.weight, 0) // config.key_dim,
        )

    def __call__(
        self, x: jax.Array, state: RecurrentState, step: Step
    ) -> tuple[jax.Array, RecurrentState]:
        """x [T, hidden] -> [T, hidden], and the state after these tokens."""
        config, backend = self.config, self.options.attention
        *qkv, gate = fused.project_columns(x, self.q, self.k, self.v, self.output_gate)
        filters = [conv.get_value() for conv in (self.q_conv, self.k_conv, self.v_conv)]
        (q, k, v), recent = causal_conv(qkv, filters, state.recent, step.batch, backend=backend)
        by_key_head, by_head = (len(x), -1, config.key_dim), (len(x), -1, config.value_dim)
        heads, memory = gated_delta_rule(
            head_point(self, step, "attention.q", q.reshape(by_key_head), per_kv_head=True),
            head_point(self, step, "attention.k", k.reshape(by_key_head), per_kv_head=True),
            head_point(self, step, "attention.v", v.reshape(by_head)),
            head_point(self, step, "attention.log_decay", self.log_decay(x)),
            head_point(self, step, "attention.beta", jax.nn.sigmoid(self.beta(x))),
            state.memory,
            step.batch,
            scale=config.scale,
            backend=backend,
        )
        opening = jax.nn.silu(gate.take().reshape(by_head).astype(jnp.float32))
        heads = (self.output_norm(heads) * opening).astype(x.dtype)
        out = self.o(head_point(self, step, "attention.heads", heads).reshape(len(x), -1))
        return out, RecurrentState(recent, memory)

    def log_decay(self, x: jax.Array) -> jax.Array:
        """[T, hidden] -> float32 [T, heads], the log of what each token leaves of the memory."""
        time_step = jax.nn.softplus(self.time_step(x) + self.time_step_bias.get_value())
        return -jnp.exp(self.log_rate.get_value()) * time_step


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeltaNetConfig(AttentionConfig):
    """A gated delta net. Each of its `heads` has a memory [key_dim, value_dim].

    Attributes:
        key_heads: the heads of the queries and keys, each of which serves a group of `heads`.
        conv_width: the tokens that the causal convolution of q, k and v spans.
    """

    is_recurrent = True

    key_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    def __post_init__(self) -> None:
        if min(self.heads, self.key_heads, self.key_dim, self.value_dim, self.conv_width - 1) < 1:
            raise ArgumentError("a delta net needs positive sizes, and a convolution of 2 or more")
        if self.heads % self.key_heads:
            raise ArgumentError(f"{self.key_heads} key heads do not divide {self.heads} heads")

    @property
    def kv_heads(self) -> int:
        """The heads that groups share, by the name that sharding and the points know them."""
        return self.key_heads

    @property
    def group_size(self) -> int:
        return self.heads // self.key_heads

    @property
    def channels(self) -> tuple[int, int, int]:
        """The widths of q, k and v."""
        keys = self.key_heads * self.key_dim
        return keys, keys, self.heads * self.value_dim

    def build(self, scope: Scope, model: ModelConfig) -> GatedDeltaNet:
        return GatedDeltaNet(scope, self, model)

    def empty_cache(self, pages: int, slots: int, dtype: str, fp8: bool) -> RecurrentState:
        """The memory is always float32, since its rounding errors would add up token by token."""
        recent = tuple(jnp.zeros((slots, self.conv_width - 1, n), dtype) for n in self.channels)
        shape = slots, self.heads, self.key_dim, self.value_dim
        return RecurrentState(recent, jnp.zeros(shape, jnp.float32))

    def head_axes(self) -> dict[str, HeadAxis]:
        keys = HeadAxis(0, self.key_dim, per_kv_head=True)
        return (
            dict.fromkeys(("q", "k", "q_conv", "k_conv"), keys)
            | dict.fromkeys(("v", "v_conv", "output_gate"), HeadAxis(0, self.value_dim))
            | dict.fromkeys(("beta", "time_step", "time_step_bias", "log_rate"), HeadAxis(0, 1))
            | {"o": HeadAxis(1, self.value_dim)}
        )

    def point_shapes(self, keys: int) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys("qk", (self.key_heads, self.key_dim))
        shapes |= dict.fromkeys(("v", "heads"), (self.heads, self.value_dim))
        shapes |= dict.fromkeys(("log_decay", "beta"), (self.heads,))
        return {f"attention.{name}": shape for name, shape in shapes.items()}

    def scratch_floats(self, max_context: int) -> int:
        return 2 * sum(self.channels) + self.heads * (2 * self.value_dim + CHUNK)

    def describe(self) -> str:
        heads = f"{self.heads} heads of {self.key_dim} x {self.value_dim}"
        return f"a gated delta net with {heads} on {self.key_heads} key heads"

    def tokens_read(self, context: int) -> int:
        return 0
