"""The dimensions of published models, by name."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from moejax_kernels import Routing, Selection, Swiglu
from moejax_kernels.errors import check_choice
from moejax_models.config import (
    AttentionConfig,
    LayerConfig,
    Llama3Scaling,
    MlpConfig,
    ModelConfig,
    MoeConfig,
    QueryScaling,
    RopeConfig,
    Yarn,
    with_layers,
    yarn_gain,
)
from moejax_models.layers.block_sparse import BlockSparseConfig
from moejax_models.layers.delta_net import DeltaNetConfig
from moejax_models.layers.gqa import GqaConfig
from moejax_models.layers.mla import MlaConfig
from moejax_models.layers.token_sparse import TokenSparseConfig


def _gqa(heads: int, kv_heads: int, dim: int, theta: float, **changes: Any) -> GqaConfig:
    settings = {"scale": dim**-0.5, "rope": RopeConfig(theta=theta, dim=dim), **changes}
    return GqaConfig(heads=heads, kv_heads=kv_heads, head_dim=dim, **settings)


def _qwen3_moe(hidden: int, layers: int, heads: int, width: int) -> ModelConfig:
    attention = _gqa(heads, 4, 128, theta=1e6, qk_norm=True)
    moe = MoeConfig(experts=128, width=width, routing=Routing(top_k=8))
    return _stack("qwen3-moe", 151936, hidden, 40960, attention, [moe] * layers)


def _qwen_hybrid(
    family: str, vocabulary: int, layers: int, experts: int, top_k: int
) -> ModelConfig:
    rope = RopeConfig(theta=1e7, dim=64)
    full = _gqa(16, 2, 256, rope.theta, rope=rope, qk_norm=True, output_gate=True)
    sizes = {"key_dim": 128, "value_dim": 128, "conv_width": 4}
    delta_net = DeltaNetConfig(heads=32, key_heads=16, scale=128**-0.5, **sizes)
    routing = Routing(top_k=top_k)
    moe = MoeConfig(experts=experts, width=512, routing=routing, shared_width=512, shared_gate=True)
    four = (LayerConfig(delta_net, moe),) * 3 + (LayerConfig(full, moe),)
    return ModelConfig(
        family=family,
        vocab_size=vocabulary,
        hidden_size=2048,
        layers=four * (layers // 4),
        max_context=262144,
        norm_offset=1.0,
    )


def _granite() -> ModelConfig:
    attention = _gqa(16, 8, 64, theta=1.5e6, scale=1 / 64)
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
    dense = _gqa(64, 4, 128, theta=5e6, qk_norm=True, rope=RopeConfig(theta=5e6, dim=64))
    sparse = BlockSparseConfig.over(dense, index_dim=128, selection=Selection())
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


def _latent(
    heads: int, query_rank: int | None, yarn: Yarn, gain: float, theta: float = 1e4,
    query_scaling: QueryScaling | None = None,
) -> MlaConfig:  # fmt: skip
    rope = RopeConfig(theta=theta, dim=64, interleaved=True, yarn=yarn, query_scaling=query_scaling)
    sizes = {"nope_dim": 128, "value_dim": 128, "rank": 512}
    scale = 192**-0.5 * yarn_gain(yarn.factor, gain) ** 2
    return MlaConfig(heads=heads, scale=scale, rope=rope, query_rank=query_rank, **sizes)


def _dense_first(
    family: str,
    vocabulary: int,
    hidden: int,
    attention: MlaConfig,
    dense: list[int],
    moes: list[MoeConfig],
) -> ModelConfig:
    """A model whose first layers have MLPs of the `dense` widths, and whose others have `moes`."""
    yarn = attention.rope.yarn
    assert yarn is not None
    mlps: list[MlpConfig | MoeConfig] = [*(MlpConfig(width=n) for n in dense), *moes]
    return _stack(family, vocabulary, hidden, int(yarn.factor * yarn.context), attention, mlps)


def _deepseek_v2_lite() -> ModelConfig:
    attention = _latent(16, None, Yarn(factor=40.0, context=4096), gain=0.707)
    routing = Routing(top_k=6, renormalize=False)
    moe = MoeConfig(experts=64, width=1408, routing=routing, shared_width=2816)
    return _dense_first("deepseek", 102400, 2048, attention, [10944], [moe] * 26)


def _deepseek_v2() -> ModelConfig:
    attention = _latent(128, 1536, Yarn(factor=40.0, context=4096), gain=0.707)
    routing = Routing(top_k=6, renormalize=False, scale=16.0, groups=8, top_groups=3, group_rank=1)
    moe = MoeConfig(experts=160, width=1536, routing=routing, shared_width=3072)
    return _dense_first("deepseek", 102400, 5120, attention, [12288], [moe] * 59)


def _deepseek_v3(sparse: bool = False) -> ModelConfig:
    attention = _latent(128, 1536, Yarn(factor=40.0, context=4096), gain=1)
    if sparse:
        attention = TokenSparseConfig.over(attention, 2048, index_heads=64, index_dim=128)
    routing = Routing(top_k=8, scoring="sigmoid", scale=2.5, groups=8, top_groups=4)
    moe = MoeConfig(
        experts=256, width=2048, routing=routing, selection_bias=True, shared_width=2048
    )
    family = "deepseek-v3.2" if sparse else "deepseek"
    return _dense_first(family, 129280, 7168, attention, [18432] * 3, [moe] * 58)


def _kimi_k2() -> ModelConfig:
    attention = _latent(64, 1536, Yarn(factor=32.0, context=4096, beta_fast=1.0), gain=1, theta=5e4)
    routing = Routing(top_k=8, scoring="sigmoid", scale=2.827)
    moe = MoeConfig(
        experts=384, width=2048, routing=routing, selection_bias=True, shared_width=2048
    )
    return _dense_first("kimi-k2", 163840, 7168, attention, [18432], [moe] * 60)


def _mistral_large_3() -> ModelConfig:
    scaling = QueryScaling(beta=0.1, context=8192)
    attention = _latent(128, 1536, Yarn(factor=36.0, context=8192), gain=0, query_scaling=scaling)
    moe = MoeConfig(experts=128, width=4096, routing=Routing(top_k=4), shared_width=4096)
    return _dense_first("mistral-large-3", 131072, 7168, attention, [16384] * 3, [moe] * 58)


def _gpt_oss(layers: int, experts: int) -> ModelConfig:
    yarn = Yarn(factor=32.0, context=4096, truncate=False, magnitude=yarn_gain(32))
    rope = RopeConfig(theta=150000.0, dim=64, yarn=yarn)
    full = _gqa(64, 8, 64, rope.theta, rope=rope, scale=1 / 8, bias=True, sinks=True)
    swiglu = Swiglu(alpha=1.702, limit=7.0, offset=1.0)
    moe = MoeConfig(experts=experts, width=2880, routing=Routing(top_k=4), swiglu=swiglu, bias=True)
    pair = LayerConfig(dataclasses.replace(full, window=128), moe), LayerConfig(full, moe)
    return ModelConfig(
        family="gpt-oss",
        vocab_size=201088,
        hidden_size=2880,
        layers=pair * (layers // 2),
        max_context=131072,
        norm_eps=1e-5,
    )


def _mixtral_8x7b() -> ModelConfig:
    attention = _gqa(32, 8, 128, theta=1e6)
    moe = MoeConfig(experts=8, width=14336, routing=Routing(top_k=2))
    return _stack("mixtral", 32000, 4096, 32768, attention, [moe] * 32, norm_eps=1e-5)


def _stack(
    family: str, vocabulary: int, hidden: int, context: int, attention: AttentionConfig,
    mlps: Sequence[MlpConfig | MoeConfig], norm_eps: float = 1e-6,
) -> ModelConfig:  # fmt: skip
    """A model with one kind of attention before each of the `mlps`."""
    return ModelConfig(
        family=family,
        vocab_size=vocabulary,
        hidden_size=hidden,
        layers=tuple(LayerConfig(attention, mlp) for mlp in mlps),
        max_context=context,
        norm_eps=norm_eps,
    )


def _olmoe() -> ModelConfig:
    attention = _gqa(16, 16, 128, theta=1e4, qk_norm=True, qk_norm_across_heads=True)
    moe = MoeConfig(experts=64, width=1024, routing=Routing(top_k=8, renormalize=False))
    return _stack("olmoe", 50304, 2048, 4096, attention, [moe] * 16, norm_eps=1e-5)


def _qwen1_5_moe() -> ModelConfig:
    attention = _gqa(16, 16, 128, theta=1e6, bias=True, output_bias=False)
    routing = Routing(top_k=4, renormalize=False)
    moe = MoeConfig(experts=60, width=1408, routing=routing, shared_width=5632, shared_gate=True)
    return _stack("qwen2-moe", 151936, 2048, 8192, attention, [moe] * 24)


def _glm_moe(experts: int, top_k: int, width: int, scale: float) -> MoeConfig:
    routing = Routing(top_k=top_k, scoring="sigmoid", scale=scale)
    return MoeConfig(
        experts=experts, width=width, routing=routing, selection_bias=True, shared_width=width
    )


def _glm_4_5_air() -> ModelConfig:
    rope = RopeConfig(theta=1e6, dim=64)
    attention = _gqa(96, 8, 128, rope.theta, rope=rope, bias=True, output_bias=False)
    mlps: list[MlpConfig | MoeConfig] = [
        MlpConfig(width=10944),
        *[_glm_moe(128, 8, 1408, 1.0)] * 45,
    ]
    return _stack("glm4-moe", 151552, 4096, 131072, attention, mlps, norm_eps=1e-5)


def _glm_4_7_flash() -> ModelConfig:
    rope = RopeConfig(theta=1e6, dim=64, interleaved=True)
    sizes = {"nope_dim": 192, "value_dim": 256, "rank": 512}
    attention = MlaConfig(heads=20, scale=256**-0.5, rope=rope, query_rank=768, **sizes)
    mlps: list[MlpConfig | MoeConfig] = [MlpConfig(width=10240), *[_glm_moe(64, 4, 1536, 1.8)] * 46]
    return _stack("glm4-moe-lite", 154880, 2048, 202752, attention, mlps, norm_eps=1e-5)


def _glm_5() -> ModelConfig:
    rope = RopeConfig(theta=1e6, dim=64, interleaved=True)
    sizes = {"nope_dim": 192, "value_dim": 256, "rank": 512}
    latent = MlaConfig(heads=64, scale=256**-0.5, rope=rope, query_rank=2048, **sizes)
    attention = TokenSparseConfig.over(
        latent, 2048, index_heads=32, index_dim=128, index_interleaved=True
    )
    mlps: list[MlpConfig | MoeConfig] = [MlpConfig(width=12288)] * 3
    mlps += [_glm_moe(256, 8, 2048, 2.5)] * 75
    return _stack("glm-moe-dsa", 154880, 6144, 202752, attention, mlps, norm_eps=1e-5)


def _minimax_m2() -> ModelConfig:
    rope = RopeConfig(theta=5e6, dim=64)
    attention = _gqa(48, 8, 128, rope.theta, rope=rope, qk_norm=True, qk_norm_across_heads=True)
    routing = Routing(top_k=8, scoring="sigmoid")
    moe = MoeConfig(
        experts=256, width=1536, routing=routing, selection_bias=True, float32_router=True
    )
    return _stack("minimax-m2", 200064, 3072, 196608, attention, [moe] * 62)


def _mistral_small_4() -> ModelConfig:
    scaling = QueryScaling(beta=0.1, context=8192)
    attention = _latent(32, 1024, Yarn(factor=128.0, context=8192), gain=1, query_scaling=scaling)
    scale = 128**-0.5 * yarn_gain(128) ** 2
    attention = dataclasses.replace(attention, nope_dim=64, rank=256, scale=scale)
    moe = MoeConfig(experts=128, width=2048, routing=Routing(top_k=4), shared_width=2048)
    return _stack("mistral4", 131072, 4096, 1048576, attention, [moe] * 36)


def _llama_3_1_8b() -> ModelConfig:
    scaling = Llama3Scaling(factor=8.0, context=8192, slow=1.0, fast=4.0)
    attention = _gqa(32, 8, 128, 5e5, rope=RopeConfig(theta=5e5, dim=128, llama3=scaling))
    return _stack("llama", 128256, 4096, 131072, attention, [MlpConfig(width=14336)] * 32, 1e-5)


def _qwen3_8b() -> ModelConfig:
    attention = _gqa(32, 8, 128, theta=1e6, qk_norm=True)
    return _stack("qwen3", 151936, 4096, 40960, attention, [MlpConfig(width=12288)] * 36)


PRESETS = {
    "minimax-m3": _minimax_m3(),
    "mistral-large-3": _mistral_large_3(),
    "deepseek-v2-lite": _deepseek_v2_lite(),
    "deepseek-v2": _deepseek_v2(),
    "deepseek-v3": _deepseek_v3(),
    "deepseek-v3.2": _deepseek_v3(sparse=True),
    "kimi-k2": _kimi_k2(),
    "gpt-oss-20b": _gpt_oss(layers=24, experts=32),
    "gpt-oss-120b": _gpt_oss(layers=36, experts=128),
    "mixtral-8x7b": _mixtral_8x7b(),
    "granite-1b-a400m": _granite(),
    "qwen3-30b-a3b": _qwen3_moe(hidden=2048, layers=48, heads=32, width=768),
    "qwen3-235b-a22b": _qwen3_moe(hidden=4096, layers=94, heads=64, width=1536),
    "qwen3.5-35b-a3b": _qwen_hybrid("qwen3.5-moe", 248320, layers=40, experts=256, top_k=8),
    "qwen3-next-80b-a3b": _qwen_hybrid("qwen3-next", 151936, layers=48, experts=512, top_k=10),
    "olmoe-1b-7b": _olmoe(),
    "qwen1.5-moe-a2.7b": _qwen1_5_moe(),
    "glm-4.5-air": _glm_4_5_air(),
    "glm-4.7-flash": _glm_4_7_flash(),
    "glm-5": _glm_5(),
    "minimax-m2": _minimax_m2(),
    "mistral-small-4": _mistral_small_4(),
    "llama-3.1-8b": _llama_3_1_8b(),
    "qwen3-8b": _qwen3_8b(),
}


def preset(name: str, layers: int | None = None, first_layer: int = 0) -> ModelConfig:
    """The named config, reduced to `layers` layers from `first_layer` on."""
    check_choice("the preset", name, tuple(PRESETS))
    return with_layers(PRESETS[name], layers, first_layer)
