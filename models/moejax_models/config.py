"""What a model is: one frozen config that lists each layer's attention and feed-forward."""

import dataclasses

from moejax_kernels import Routing, Selection, Swiglu
from moejax_kernels.errors import ArgumentError, check_integer


@dataclasses.dataclass(frozen=True, kw_only=True)
class IndexerConfig:
    """What makes attention block-sparse: the size of the index heads, and the selection rule."""

    head_dim: int
    selection: Selection


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    """Grouped-query attention with half-split RoPE on the first `rotary_dim` channels, or on all.

    `qk_norm` normalizes each head first. `dense` ignores the indexer, for ablations.
    """

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope_theta: float
    qk_norm: bool = False
    rotary_dim: int | None = None
    indexer: IndexerConfig | None = None
    dense: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class MlpConfig:
    """One SwiGLU MLP."""

    width: int
    swiglu: Swiglu = Swiglu()


@dataclasses.dataclass(frozen=True, kw_only=True)
class MoeConfig:
    """A router over `experts` SwiGLU MLPs, and with `shared_width` one that every token takes."""

    experts: int
    width: int
    routing: Routing
    swiglu: Swiglu = Swiglu()
    selection_bias: bool = False
    float32_router: bool = False
    shared_width: int = 0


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
    norm_offset: float = 0.0  # Added to every norm's weight: 1 in a Gemma norm.
    tied_head: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0


def with_top_blocks(config: ModelConfig, top_blocks: int | str | None) -> ModelConfig:
    """The config with another number of blocks a query, or with "all" of them: dense attention."""
    if top_blocks is None:
        return config
    if not any(layer.attention.indexer for layer in config.layers):
        raise ArgumentError(f"top_blocks needs sparse attention, which this {config.family} lacks")
    if top_blocks != "all":
        check_integer("top_blocks, unless it is 'all',", top_blocks, 1)

    def change(attention: AttentionConfig) -> AttentionConfig:
        if attention.indexer is None:
            return attention
        if top_blocks == "all":
            return dataclasses.replace(attention, dense=True)
        selection = dataclasses.replace(attention.indexer.selection, top_k=int(top_blocks))
        indexer = dataclasses.replace(attention.indexer, selection=selection)
        return dataclasses.replace(attention, indexer=indexer)

    layers = tuple(
        LayerConfig(change(layer.attention), layer.feed_forward) for layer in config.layers
    )
    return dataclasses.replace(config, layers=layers)
