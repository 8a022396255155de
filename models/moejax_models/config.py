"""What a model is: one frozen config that lists each layer's attention and feed-forward."""

import dataclasses

from moejax_kernels import Routing


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    """Grouped-query attention with half-split RoPE; `qk_norm` normalizes each head before it."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope_theta: float
    qk_norm: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class MlpConfig:
    """One SwiGLU MLP."""

    width: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class MoeConfig:
    """A router over `experts` SwiGLU MLPs."""

    experts: int
    width: int
    routing: Routing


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
    tied_head: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
