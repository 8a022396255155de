"""The dimensions of published models, by name."""

import dataclasses

from moejax_kernels import Routing, Selection, Swiglu
from moejax_kernels.errors import check_choice, check_integer
from moejax_models.config import (
    AttentionConfig,
    IndexerConfig,
    LayerConfig,
    MlpConfig,
    ModelConfig,
    MoeConfig,
)


def _qwen3_moe(hidden: int, layers: int, heads: int, width: int) -> ModelConfig:
    attention = AttentionConfig(
        heads=heads, kv_heads=4, head_dim=128, scale=128**-0.5, rope_theta=1e6, qk_norm=True
    )
    moe = MoeConfig(experts=128, width=width, routing=Routing(top_k=8))
    return ModelConfig(
        family="qwen3-moe",
        vocab_size=151936,
        hidden_size=hidden,
        layers=(LayerConfig(attention, moe),) * layers,
        max_context=40960,
    )


def _granite() -> ModelConfig:
    attention = AttentionConfig(heads=16, kv_heads=8, head_dim=64, scale=1 / 64, rope_theta=1.5e6)
    moe = MoeConfig(experts=32, width=512, routing=Routing(top_k=8))
    return ModelConfig(
        family="granite-moe",
        vocab_size=49155,
        hidden_size=1024,
        layers=(LayerConfig(attention, moe),) * 24,
        max_context=131072,
        tied_head=True,
        embedding_scale=12.0,
        residual_scale=0.22,
        logit_scale=1 / 6,
    )


def _minimax_m3() -> ModelConfig:
    dense = AttentionConfig(
        heads=64,
        kv_heads=4,
        head_dim=128,
        scale=128**-0.5,
        rope_theta=5e6,
        qk_norm=True,
        rotary_dim=64,
    )
    sparse = dataclasses.replace(dense, indexer=IndexerConfig(head_dim=128, selection=Selection()))
    swiglu = Swiglu(alpha=1.702, limit=7.0, offset=1.0)
    moe = MoeConfig(
        experts=128,
        width=3072,
        routing=Routing(top_k=4, scoring="sigmoid", scale=2.0),
        swiglu=swiglu,
        selection_bias=True,
        float32_router=True,
        shared_width=3072,
    )
    first = LayerConfig(dense, MlpConfig(width=12288, swiglu=swiglu))
    return ModelConfig(
        family="minimax-m3",
        vocab_size=200064,
        hidden_size=6144,
        layers=(first,) * 3 + (LayerConfig(sparse, moe),) * 57,
        max_context=1048576,
        norm_offset=1.0,
    )


PRESETS = {
    "minimax-m3": _minimax_m3(),
    "granite-1b-a400m": _granite(),
    "qwen3-30b-a3b": _qwen3_moe(hidden=2048, layers=48, heads=32, width=768),
    "qwen3-235b-a22b": _qwen3_moe(hidden=4096, layers=94, heads=64, width=1536),
}


def preset(name: str, layers: int | None = None, first_layer: int = 0) -> ModelConfig:
    """The named config, cut to `layers` layers from `first_layer` on."""
    check_choice("the preset", name, tuple(PRESETS))
    config = PRESETS[name]
    check_integer("first_layer", first_layer, 0, len(config.layers) - 1)
    if layers is not None:
        check_integer("layers", layers, 1, len(config.layers) - first_layer)
    return dataclasses.replace(config, layers=config.layers[first_layer:][:layers])
