"""Qwen's MoE models.

Qwen1.5-MoE and Qwen2-MoE have biases on q, k and v, and a shared expert with a gate. Qwen3-MoE has
neither, but has a norm on each query and key head.
"""

import dataclasses

from moejax_checkpoints.config_json import ConfigJson
from moejax_checkpoints.huggingface.families import common
from moejax_models.config import LayerConfig, MlpConfig, ModelConfig, MoeConfig
from moejax_models.layers.gqa import GqaConfig


def translate_qwen2(settings: ConfigJson) -> ModelConfig:
    bias = settings.flag("qkv_bias", True)
    attention = common.attention(settings, qk_norm=False)
    attention = dataclasses.replace(attention, bias=bias, output_bias=False)
    shared = settings.count("shared_expert_intermediate_size")
    moe = dataclasses.replace(_moe(settings), shared_width=shared, shared_gate=True)
    return _model(settings, "qwen2-moe", attention, moe)


def translate_qwen3(settings: ConfigJson) -> ModelConfig:
    return _model(settings, "qwen3-moe", common.attention(settings, qk_norm=True), _moe(settings))


def _moe(settings: ConfigJson) -> MoeConfig:
    experts_key = "num_local_experts" if settings.has("num_local_experts") else "num_experts"
    renormalize = settings.flag("norm_topk_prob", False)
    return common.moe(settings, experts_key, "moe_intermediate_size", renormalize=renormalize)


def feed_forwards(settings: ConfigJson, moe: MoeConfig) -> list[MlpConfig | MoeConfig]:
    """Each layer's experts, or its dense MLP."""
    dense, period = settings.integers("mlp_only_layers"), settings.count("decoder_sparse_step", 1)
    is_dense = (i in dense or (i + 1) % period for i in range(settings.count("num_hidden_layers")))
    return [MlpConfig(width=settings.count("intermediate_size")) if d else moe for d in is_dense]


def _model(settings: ConfigJson, family: str, attention: GqaConfig, moe: MoeConfig) -> ModelConfig:
    common.refuse_variants(settings)
    mlps = feed_forwards(settings, moe)
    return common.model(settings, family, [LayerConfig(attention, mlp) for mlp in mlps])


NAMES = (common.NAMES | common.MOE_NAMES) | common.in_layer(
    {
        "moe.shared_gate": "mlp.shared_expert_gate",
        **{f"moe.shared.{x}": f"mlp.shared_expert.{x}_proj" for x in common.MATRICES},
    }
)

QWEN2 = common.Family(("Qwen2MoeForCausalLM",), translate_qwen2, NAMES)
QWEN3 = common.Family(("Qwen3MoeForCausalLM",), translate_qwen3, NAMES)
