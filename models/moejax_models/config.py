"""A model's architecture, as one frozen config that lists each layer's attention and MLP."""

import abc
import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

from moejax_kernels import Routing, Swiglu
from moejax_kernels.errors import check_integer
from moejax_models.cache import AnyLayerCache


@dataclasses.dataclass(frozen=True, kw_only=True)
class Yarn:
    """YaRN divides by `factor` the RoPE frequencies that rotate few times in the old `context`.

    Frequencies that rotate between `beta_slow` and `beta_fast` times are interpolated. `magnitude`
    multiplies the cosines and sines.
    """

    factor: float
    context: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    magnitude: float = 1.0


def yarn_gain(factor: float, weight: float = 1.0) -> float:
    """YaRN's `mscale`, which corrects the flatter attention of a context `factor` times as long."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Llama3Scaling:
    """Divides by `factor` the RoPE frequencies that rotate under `slow` times in the old `context`.

    Those that rotate between `slow` and `fast` times are interpolated.
    """

    factor: float
    context: int
    slow: float
    fast: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class QueryScaling:
    """Multiplies the query at position t by `1 + beta * ln(1 + t // context)`, as in Llama 4."""

    beta: float
    context: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class RopeConfig:
    """Rotary position embeddings.

    Attributes:
        dim: the number of channels that are rotated.
        interleaved: whether neighbouring channels form a pair, in place of the two halves.
    """

    theta: float
    dim: int
    interleaved: bool = False
    yarn: Yarn | None = None
    llama3: Llama3Scaling | None = None
    query_scaling: QueryScaling | None = None


class HeadAxis(NamedTuple):
    """An axis of a weight that has `width` entries for each query head, or for each KV head."""

    axis: int
    width: int
    per_kv_head: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionConfig(abc.ABC):
    """The base of every kind of attention. A kind owns its module, its cache and its sharding.

    Attributes:
        scale: multiplies the attention logits.
        read_only_points: the named points that cannot be edited.
        is_recurrent: whether it keeps a state for each sequence, which cannot go back a token.
    """

    read_only_points: ClassVar[tuple[str, ...]] = ("attention.pattern", "attention.blocks")
    is_recurrent: ClassVar[bool] = False

    heads: int
    scale: float

    @abc.abstractmethod
    def build(self, scope: Any, model: "ModelConfig") -> Any:
        """Makes the module, whose `local_config` has the heads that one device holds."""

    @abc.abstractmethod
    def empty_cache(self, pages: int, slots: int, dtype: str, fp8: bool) -> AnyLayerCache:
        """Allocates one layer's cache, for `pages` pages of tokens in up to `slots` sequences."""

    @abc.abstractmethod
    def head_axes(self) -> dict[str, HeadAxis]:
        """The weights that are sharded by head, by their names within the module."""

    @abc.abstractmethod
    def point_shapes(self, keys: int) -> dict[str, tuple[int, ...]]:
        """The shape of one token's value at each point inside the module, with `keys` keys."""

    @abc.abstractmethod
    def scratch_floats(self, max_context: int) -> int:
        """An upper estimate of the float32 numbers that one token needs at once in prefill."""

    @abc.abstractmethod
    def describe(self) -> str:
        """The sizes in a few words, for `lm.describe()`."""

    @property
    def group_size(self) -> int:
        """The query heads that read one KV head. A device holds whole groups, or part of one."""
        return 1

    @property
    def reuses_selection(self) -> bool:
        """Whether the layer attends to what the layer before it chose."""
        return False

    def tokens_read(self, context: int) -> int:
        """How many cached keys and values a query at the end of `context` tokens reads."""
        return context


@dataclasses.dataclass(frozen=True, kw_only=True)
class MlpConfig:
    """One dense SwiGLU MLP."""

    width: int
    swiglu: Swiglu = Swiglu()


@dataclasses.dataclass(frozen=True, kw_only=True)
class MoeConfig:
    """A router over `experts` SwiGLU MLPs.

    Attributes:
        bias: whether the router and the experts' three matrices have biases.
        selection_bias: whether a bias is added to the scores that choose the experts.
        shared_width: the width of a shared expert that every token goes through, or 0 for none.
        shared_gate: whether the shared expert's output is multiplied by a learned sigmoid gate.
    """

    experts: int
    width: int
    routing: Routing
    swiglu: Swiglu = Swiglu()
    bias: bool = False
    selection_bias: bool = False
    float32_router: bool = False
    shared_width: int = 0
    shared_gate: bool = False


@dataclasses.dataclass(frozen=True)
class LayerConfig:
    attention: AttentionConfig
    feed_forward: MlpConfig | MoeConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """A pre-norm decoder. The three scales multiply the embedding, each branch, and the logits."""

    family: str
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerConfig, ...]
    max_context: int
    norm_eps: float = 1e-6
    norm_offset: float = 0.0  # This is added to every norm's weight. It is 1 in a Gemma norm.
    tied_head: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0


def expert_layers(config: ModelConfig) -> dict[int, MoeConfig]:
    """The config of each MoE layer's experts, by layer number."""
    mlps = enumerate(layer.feed_forward for layer in config.layers)
    return {number: mlp for number, mlp in mlps if isinstance(mlp, MoeConfig)}


def has_recurrent_layers(config: ModelConfig) -> bool:
    return any(layer.attention.is_recurrent for layer in config.layers)


def with_layers(config: ModelConfig, layers: int | None, first_layer: int = 0) -> ModelConfig:
    """The config with only `layers` layers, or all that there are, from `first_layer` on."""
    check_integer("first_layer", first_layer, 0, len(config.layers) - 1)
    if layers is not None:
        check_integer("layers", layers, 1, len(config.layers) - first_layer)
    return dataclasses.replace(config, layers=config.layers[first_layer:][:layers])


def with_yarn_context(config: ModelConfig) -> ModelConfig:
    """The config with a `max_context` of at least the length that YaRN stretches the model to.

    Qwen's model cards have users add YaRN and leave `max_position_embeddings` as it is.
    """
    ropes = (getattr(layer.attention, "rope", None) for layer in config.layers)
    yarns = (rope.yarn for rope in ropes if rope)
    stretched = min((yarn.factor * yarn.context if yarn else 0 for yarn in yarns), default=0)
    longest = max(config.max_context, int(min(stretched, 2**31 - 1)))
    return dataclasses.replace(config, max_context=longest)
