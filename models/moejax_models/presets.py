"""The dimensions of published models, by name."""

import dataclasses

from moejax_kernels import Routing
from moejax_kernels.errors import check_choice, check_integer
from moejax_models.config import AttentionConfig, LayerConfig, ModelConfig, MoeConfig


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


PRESETS = {
    "granite-1b-a400m": _granite(),
    "qwen3-30b-a3b": _qwen3_moe(hidden=2048, layers=48, heads=32, width=768),
    "qwen3-235b-a22b": _qwen3_moe(hidden=4096, layers=94, heads=64, width=1536),
}


def preset(name: str, layers: int | None = None) -> ModelConfig:
    """The named config, cut to its first `layers` layers."""
    check_choice("the preset", name, tuple(PRESETS))
    config = PRESETS[name]
    if layers is not None:
        check_integer("layers", layers, 1, len(config.layers))
    return dataclasses.replace(config, layers=config.layers[:layers])
