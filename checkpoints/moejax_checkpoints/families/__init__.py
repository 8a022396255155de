"""The model families: each is a translation of its config and a table of its tensors' names."""

from moejax_checkpoints.families import granite_moe, minimax_m3, qwen3_moe
from moejax_checkpoints.families.common import Family
from moejax_checkpoints.settings import Settings

# By `model_type`.
FAMILIES = {
    "granitemoe": granite_moe.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
    "minimax_m3_vl": minimax_m3.FAMILY,
    "minimax_m3": minimax_m3.FAMILY,
}


def family_of(settings: Settings) -> Family:
    """The family that a config.json belongs to."""
    model_type = settings.values.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        known = ", ".join(FAMILIES)
        raise settings.error("model_type", f"an unknown architecture; moejax has {known}")
    family = FAMILIES[model_type]
    settings.only("architectures", *([name] for name in family.architectures))
    return family
