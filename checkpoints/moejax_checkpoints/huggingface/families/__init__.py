"""The model families: each is a translation of its config and a table of its tensors' names."""

import json
from collections.abc import Mapping
from typing import Any

from moejax_checkpoints.config_json import ConfigJson
from moejax_checkpoints.hub import CONFIG, MISTRAL_CONFIG, CheckpointFiles
from moejax_checkpoints.huggingface.families import (
    deepseek,
    deepseek_v32,
    glm4_moe,
    gpt_oss,
    granite_moe,
    llama,
    minimax_m2,
    minimax_m3,
    mistral4,
    mistral_large_3,
    mixtral,
    olmoe,
    qwen_hybrid,
    qwen_moe,
)
from moejax_checkpoints.huggingface.families.common import Family
from moejax_kernels.errors import CheckpointError, reported_as
from moejax_models.config import ModelConfig, with_yarn_context

# By config.json's `model_type`.
FAMILIES = {
    "deepseek_v2": deepseek.V2,
    "deepseek_v3": deepseek.V3,
    "deepseek_v32": deepseek_v32.FAMILY,
    "glm4_moe": glm4_moe.FAMILY,
    "glm4_moe_lite": glm4_moe.LITE,
    "glm_moe_dsa": deepseek_v32.GLM,
    "gpt_oss": gpt_oss.FAMILY,
    "granitemoe": granite_moe.FAMILY,
    "kimi_k2": deepseek.KIMI,
    "kimi_k25": deepseek.KIMI,
    "llama": llama.LLAMA,
    "minimax_m2": minimax_m2.FAMILY,
    "minimax_m3": minimax_m3.FAMILY,
    "minimax_m3_vl": minimax_m3.FAMILY,
    "mistral3": mistral4.FAMILY,
    "mistral4": mistral4.FAMILY,
    "mixtral": mixtral.FAMILY,
    "olmoe": olmoe.FAMILY,
    "qwen2_moe": qwen_moe.QWEN2,
    "qwen3": llama.QWEN3,
    "qwen3_5_moe": qwen_hybrid.QWEN3_5,
    "qwen3_5_moe_text": qwen_hybrid.QWEN3_5_TEXT,
    "qwen3_moe": qwen_moe.QWEN3,
    "qwen3_next": qwen_hybrid.NEXT,
}


def identify(files: CheckpointFiles) -> tuple[ConfigJson, Family]:
    """A checkpoint's config and family. Mistral's params.json serves if config.json does not."""
    native = files.has(MISTRAL_CONFIG)
    settings = ConfigJson({}) if native and not files.has(CONFIG) else files.settings(CONFIG)
    family = FAMILIES.get(str(settings.values.get("model_type")))
    # Mistral publishes both layouts side by side, and its own is read unless it was left out.
    has_both = family is mistral4.FAMILY and (
        files.repository or any(files.folder.glob("consolid*"))
    )
    if native and (family is None or has_both):
        return files.settings(MISTRAL_CONFIG), mistral_large_3.FAMILY
    return settings, family_of(settings)


def translate(values: Mapping[str, Any]) -> ModelConfig:
    """The model that a dict in the form of a config.json describes."""
    with reported_as(CheckpointError, "the config is not JSON", TypeError, ValueError):
        settings = ConfigJson(json.loads(json.dumps(dict(values))), "the config: ")
    return with_yarn_context(family_of(settings).translate(settings))


def family_of(settings: ConfigJson) -> Family:
    family = FAMILIES.get(str(settings.values.get("model_type")))
    if family is None:
        known = ", ".join(FAMILIES)
        raise settings.error("model_type", f"an unknown architecture; moejax has {known}")
    settings.only("architectures", *([name] for name in family.architectures))
    return family
