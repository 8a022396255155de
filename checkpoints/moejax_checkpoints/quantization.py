"""The quantization conventions that a checkpoint may follow."""

import numpy as np

from moejax_checkpoints.errors import CheckpointError
from moejax_checkpoints.names import Finder
from moejax_checkpoints.settings import Settings


def stored_format(settings: Settings) -> str | None:
    """The format of a checkpoint's 8-bit matrices, or None if it is not quantized.

    The config's list of exceptions is not needed: each tensor's dtype says whether it is one.
    """
    places = [
        s for s in (settings, settings.section("text_config")) if s.has("quantization_config")
    ]
    if not places:
        return None
    config = places[0].section("quantization_config")
    if config.values.get("quant_method") != "mxfp8":
        raise places[0].error("quantization_config", "and moejax reads only quant_method mxfp8")
    config.only("weight_block_size", [1, 32])
    config.only("activation_scheme", "dynamic")
    config.only("moe_quant_algo")
    return "mxfp8"


def cache_scales(finder: Finder, layer: int) -> np.ndarray:
    """The scales of a layer's FP8 keys and values [2]: the checkpoint's, or else 1."""
    attention = finder.stored(f"layers.{layer}.attention.k").name.removesuffix("k_proj.weight")

    def find(*names: str, default: float) -> float:
        for name in names:
            if (located := finder.scalar(attention + name)) is not None:
                scale = float(located.read().item())
                if not 0 < scale < np.inf:
                    raise CheckpointError(f"tensor {attention + name} is {scale}, not positive")
                return scale
        return default

    find("q_scale", default=1)  # Queries are never rounded here.
    key = find("k_proj.k_scale", "k_scale", "kv_scale", default=1)
    return np.array([key, find("v_proj.v_scale", "v_scale", default=key)], np.float32)
