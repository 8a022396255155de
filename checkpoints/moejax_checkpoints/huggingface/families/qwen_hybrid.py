"""Qwen3-Next and Qwen3.5-MoE: gated delta nets, with gated full attention in every fourth layer.

They differ in how the delta net's projections are packed, and Qwen3.5 has a vision tower. For text,
its multimodal RoPE is the ordinary one.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping

from moejax_checkpoints.config_json import ConfigJson
from moejax_checkpoints.huggingface.families import common, qwen_moe
from moejax_checkpoints.huggingface.names import NameTable, TensorName
from moejax_models.config import AttentionConfig, LayerConfig, MlpConfig, ModelConfig, MoeConfig
from moejax_models.layers.delta_net import DeltaNetConfig
from moejax_models.layers.gqa import GqaConfig

_LINEAR, _FULL = "linear_attention", "full_attention"


def translate_next(settings: ConfigJson) -> ModelConfig:
    moe = _moe(settings, settings.flag("norm_topk_prob", True))
    return _model(settings, "qwen3-next", qwen_moe.feed_forwards(settings, moe))


def translate_3_5(whole: ConfigJson) -> ModelConfig:
    settings = whole.text()
    settings.only("model_type", "qwen3_5_moe_text")
    settings.only("mlp_only_layers", [])
    settings.only("decoder_sparse_step", 1)
    settings.only("norm_topk_prob", True)
    moes: list[MlpConfig | MoeConfig] = [_moe(settings, True)] * settings.count("num_hidden_layers")
    config = _model(settings, "qwen3.5-moe", moes)
    return dataclasses.replace(config, tied_head=whole.flag("tie_word_embeddings", False))


def _moe(settings: ConfigJson, renormalize: bool) -> MoeConfig:
    moe = common.moe(settings, "num_experts", "moe_intermediate_size", renormalize=renormalize)
    shared = settings.count("shared_expert_intermediate_size")
    return dataclasses.replace(moe, shared_width=shared, shared_gate=True)


def _model(settings: ConfigJson, family: str, mlps: list[MlpConfig | MoeConfig]) -> ModelConfig:
    settings.only("hidden_act", "silu")
    settings.only("attn_output_gate", True)
    settings = settings.with_defaults(head_dim=256, partial_rotary_factor=0.25)
    full = common.attention(settings, qk_norm=True, partial_rope=True)
    full = dataclasses.replace(full, output_gate=True, bias=settings.flag("attention_bias", False))
    kinds = {_FULL: full, _LINEAR: _delta_net(settings)}
    period = settings.count("full_attention_interval", 4)
    usual = [_LINEAR if (number + 1) % period else _FULL for number in range(len(mlps))]
    names = settings.layer_kinds("layer_types", kinds, len(mlps)) or usual
    layers = [LayerConfig(kinds[name], mlp) for name, mlp in zip(names, mlps, strict=True)]
    return dataclasses.replace(common.model(settings, family, layers), norm_offset=1.0)


def _delta_net(settings: ConfigJson) -> DeltaNetConfig:
    heads, key_heads = (settings.count(f"linear_num_{kind}_heads") for kind in ("value", "key"))
    if heads % key_heads:
        raise settings.error("linear_num_key_heads", f"which does not divide {heads} value heads")
    key_dim = settings.count("linear_key_head_dim")
    with settings.attributed_to("linear_conv_kernel_dim"):
        return DeltaNetConfig(
            heads=heads,
            key_heads=key_heads,
            key_dim=key_dim,
            value_dim=settings.count("linear_value_head_dim"),
            conv_width=settings.count("linear_conv_kernel_dim"),
            scale=key_dim**-0.5,
        )


def _sections(tensor: str, sizes: Mapping[str, int], **layout: bool) -> dict[str, TensorName]:
    """The weights that take turns in the rows of one tensor, each with so many rows at a time."""
    whole = TensorName(tensor, parts=len(sizes), axis=0, sections=tuple(sizes.values()), **layout)
    return {name: dataclasses.replace(whole, part=part) for part, name in enumerate(sizes)}


def _packed_by_key_head(config: DeltaNetConfig) -> dict[str, TensorName]:
    keys, values, group = config.key_dim, config.group_size * config.value_dim, config.group_size
    sizes = {"q": keys, "k": keys, "v": values, "output_gate": values}
    gates = _sections("in_proj_ba.weight", {"beta": group, "time_step": group})
    return _sections("in_proj_qkvz.weight", sizes) | gates


def _packed_by_kind(config: DeltaNetConfig) -> dict[str, TensorName]:
    apart = {"output_gate": "z", "beta": "b", "time_step": "a"}
    names = {name: TensorName(f"in_proj_{letter}.weight") for name, letter in apart.items()}
    return names | _sections("in_proj_qkv.weight", dict(zip("qkv", config.channels, strict=True)))


def _attention_names(
    projections: Callable[[DeltaNetConfig], dict[str, TensorName]], root: str,
    attention: AttentionConfig,
) -> NameTable:  # fmt: skip
    if isinstance(attention, DeltaNetConfig):
        filters = dict(zip(("q_conv", "k_conv", "v_conv"), attention.channels, strict=True))
        module, names = "linear_attn", projections(attention)
        names |= _sections("conv1d.weight", filters, depthwise=True) | {
            "time_step_bias": TensorName("dt_bias"),
            "log_rate": TensorName("A_log"),
            "output_norm": TensorName("norm.weight"),
            "o": TensorName("out_proj.weight"),
        }
    else:
        assert isinstance(attention, GqaConfig)
        sizes = dict.fromkeys(("q", "output_gate"), attention.head_dim)
        biases = {f"{name}.bias": size for name, size in sizes.items()}
        module = "self_attn"
        names = _sections("q_proj.weight", sizes) | _sections("q_proj.bias", biases)
    table: dict[str, str | TensorName] = {
        f"attention.{name}": dataclasses.replace(at, name=f"{module}.{at.name}")
        for name, at in names.items()
    }
    return common.in_layer(table, f"{root}layers")


def _qwen3_5(architecture: str, root: str) -> common.Family:
    """The text model is published under `root`, and is read with or without `language_model`."""
    names = {
        name: dataclasses.replace(at, name=at.name.replace("model.", root, 1))
        for name, at in qwen_moe.NAMES.items()
    }
    return common.Family(
        (architecture,),
        translate_3_5,
        names,
        skipped=(r"(model\.)?visual\.", r"mtp\."),
        renames=((r"^model\.(?!visual\.)(language_model\.)?", root),),
        aliases=((r"^model\.language_model\.", "model."),),
        attention_names=functools.partial(_attention_names, _packed_by_kind, root),
    )


NEXT = common.Family(
    ("Qwen3NextForCausalLM",),
    translate_next,
    qwen_moe.NAMES,
    skipped=(r"mtp\.",),
    attention_names=functools.partial(_attention_names, _packed_by_key_head, "model."),
)
QWEN3_5 = _qwen3_5("Qwen3_5MoeForConditionalGeneration", "model.language_model.")
QWEN3_5_TEXT = _qwen3_5("Qwen3_5MoeForCausalLM", "model.")
