"""An export's config: the source's own, with the model's numbers of layers and experts."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from moejax_checkpoints.config_json import ConfigJson
from moejax_checkpoints.hub import CONFIG, MISTRAL_CONFIG
from moejax_checkpoints.huggingface import families
from moejax_checkpoints.huggingface.families import mistral_large_3
from moejax_checkpoints.huggingface.families.common import Family
from moejax_kernels.errors import CheckpointError
from moejax_models.config import ModelConfig, expert_layers, with_yarn_context

_LAYER_COUNTS = "num_hidden_layers", "n_layers"
_EXPERT_COUNTS = "num_experts", "num_local_experts", "n_routed_experts"
_BY_LAYER = (
    "layer_types", "mlp_layer_types", "moe_layer_freq", "attn_type_list", "sparse_attention_freq",
    "sparse_disable_index_value", "indexer_types", "index_topk_pattern",
)  # fmt: skip
# `auto_map` names code that an export does not copy, and the quantization is described anew.
_DROPPED = "quantization_config", "quantization", "auto_map"


class ExportedConfig(NamedTuple):
    file: str
    values: dict[str, Any]
    family: Family


def exported_config(
    source_files: Mapping[str, bytes], config: ModelConfig, dtype: str
) -> ExportedConfig:
    """Raises unless the family's config can describe this model exactly."""
    is_native = config.family == "mistral-large-3"
    file = MISTRAL_CONFIG if is_native else CONFIG
    if file not in source_files:
        raise CheckpointError(
            f"an export starts from the model's own {file}, which a preset and a save of version 1 "
            "lack; load the published checkpoint, or give moejax.random its config"
        )
    counts = {moe.experts for moe in expert_layers(config).values()}
    if len(counts) > 1:
        raise CheckpointError(
            f"{file} has one number of experts for all layers, and this model's have from "
            f"{min(counts)} to {max(counts)}; prune as many from each, or save it as orbax"
        )
    changes: dict[str, Any] = dict.fromkeys(_LAYER_COUNTS, len(config.layers))
    changes |= {key: count for key in _EXPERT_COUNTS for count in counts}
    changes |= {"num_nextn_predict_layers": 0, "dtype": dtype, "torch_dtype": dtype}
    changes |= {"mtp_num_hidden_layers": 0}
    values = _changed(json.loads(source_files[file]), changes, len(config.layers))
    settings = ConfigJson(values, f"{file}: ")
    family = mistral_large_3.FAMILY if is_native else families.family_of(settings)
    if with_yarn_context(family.translate(settings)) != config:
        raise CheckpointError(f"the family's {file} cannot describe this model; save it as orbax")
    return ExportedConfig(file, values, family)


def _changed(values: dict[str, Any], changes: Mapping[str, Any], layers: int) -> dict[str, Any]:
    """A config's values with the changes, in every section that is about the text model."""
    result = {}
    for key, value in values.items():
        if key in ("text_config", "moe", "sparse_attention_config") and isinstance(value, dict):
            value = _changed(value, changes, layers)
        elif key in _BY_LAYER and isinstance(value, list | str):
            value = value[:layers]
        if key not in _DROPPED:
            result[key] = changes.get(key, value)
    return result
