"""gpt-oss: sliding windows, attention sinks, biases, and experts with gate and up interleaved."""

import dataclasses

from moejax_checkpoints.config_json import ConfigJson
from moejax_checkpoints.huggingface.families import common
from moejax_checkpoints.huggingface.names import TensorName
from moejax_models.config import LayerConfig, ModelConfig

_KINDS = ("sliding_attention", "full_attention")


def translate(settings: ConfigJson) -> ModelConfig:
    settings.only("hidden_act", "silu")  # So it says, though the activation is the clamped one.
    full = dataclasses.replace(
        common.attention(settings, qk_norm=False),
        bias=settings.flag("attention_bias", True),
        sinks=True,
    )
    sliding = dataclasses.replace(full, window=settings.count("sliding_window"))
    moe = dataclasses.replace(
        common.moe(settings, "num_local_experts", "intermediate_size", renormalize=True),
        swiglu=common.clamped_swiglu(settings),
        bias=True,
    )
    count = settings.count("num_hidden_layers")
    usual = [_KINDS[i % 2] for i in range(count)]
    kinds = settings.layer_kinds("layer_types", _KINDS, count) or usual
    layers = [LayerConfig(sliding if kind == _KINDS[0] else full, moe) for kind in kinds]
    return common.model(settings, "gpt-oss", layers, norm_eps=1e-5)


def _half(suffix: str, part: int, transposed: bool) -> TensorName:
    name = "mlp.experts.gate_up_proj" + suffix
    return TensorName(name, part, parts=2, interleaved=True, transposed=transposed)


NAMES = common.NAMES | common.in_layer(
    {
        "attention.sinks": TensorName("self_attn.sinks"),
        "moe.router": "mlp.router",
        "moe.router.bias": TensorName("mlp.router.bias"),
        "moe.experts.gate": _half("", 0, transposed=True),
        "moe.experts.up": _half("", 1, transposed=True),
        "moe.experts.down": TensorName("mlp.experts.down_proj", transposed=True),
        "moe.experts.gate_bias": _half("_bias", 0, transposed=False),
        "moe.experts.up_bias": _half("_bias", 1, transposed=False),
        "moe.experts.down_bias": TensorName("mlp.experts.down_proj_bias"),
    }
)

FAMILY = common.Family(("GptOssForCausalLM",), translate, NAMES)
