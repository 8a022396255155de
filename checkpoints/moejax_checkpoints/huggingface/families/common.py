"""What the families in transformers' layout have in common."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from moejax_checkpoints.config_json import ConfigJson
from moejax_checkpoints.huggingface.names import NameTable, Renames, TensorName
from moejax_kernels import Routing, Swiglu
from moejax_models.config import (
    AttentionConfig,
    LayerConfig,
    Llama3Scaling,
    ModelConfig,
    MoeConfig,
    RopeConfig,
    Yarn,
    yarn_gain,
)
from moejax_models.layers.gqa import GqaConfig
from moejax_models.layers.mla import MlaConfig


@dataclasses.dataclass(frozen=True)
class Family:
    """How to read one family's checkpoints.

    Attributes:
        architectures: the classes that a config may name.
        prefix: what the text model's tensors start with, in checkpoints that hold more than it.
        skipped: regular expressions for the starts of those other parts' tensors.
        renames: turn the tensor names that transformers has in memory, which is how trainers save
            them, into the published ones.
        aliases: turn a module's name into another that a quantization config may know it by.
        stem: what the safetensors files are called.
        fused_experts: whether its experts are published as transformers has them in memory.
        attention_names: further names, which depend on the kind and sizes of a layer's attention.
    """

    architectures: tuple[str, ...]
    translate: Callable[[ConfigJson], ModelConfig]
    names: NameTable
    prefix: str = ""
    skipped: tuple[str, ...] = ()
    renames: Renames = ()
    aliases: Renames = ()
    stem: str = "model"
    fused_experts: bool = False
    attention_names: Callable[[AttentionConfig], NameTable] = lambda attention: {}

    def names_for(self, config: ModelConfig) -> NameTable:
        """The name table of one model, with each layer's `attention_names` under its number."""
        return dict(self.names) | {
            name.replace("{layer}", str(number)): stored
            for number, layer in enumerate(config.layers)
            for name, stored in self.attention_names(layer.attention).items()
        }


def in_layer(
    table: dict[str, str | TensorName], layers: str = "model.layers"
) -> dict[str, TensorName]:
    """A name table from names within one layer. A string is a module with a `.weight`."""
    entries = {
        name: TensorName(at + ".weight") if isinstance(at, str) else at
        for name, at in table.items()
    }
    return {
        "layers.{layer}." + name: dataclasses.replace(at, name=f"{layers}.{{layer}}.{at.name}")
        for name, at in entries.items()
    }


MATRICES = ("gate", "up", "down")
NUMBERED = {"gate": "w1", "up": "w3", "down": "w2"}
NAMES = {
    "embedding": TensorName("model.embed_tokens.weight"),
    "norm": TensorName("model.norm.weight"),
    "head": TensorName("lm_head.weight"),
} | in_layer(
    {
        "attention_norm": "input_layernorm",
        "mlp_norm": "post_attention_layernorm",
        **{f"attention.{x}": f"self_attn.{x}_proj" for x in "qkvo"},
        **{f"attention.{x}.bias": TensorName(f"self_attn.{x}_proj.bias") for x in "qkvo"},
        **{f"attention.{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
        **{f"mlp.{x}": f"mlp.{x}_proj" for x in MATRICES},
    }
)
MOE_NAMES = in_layer(
    {
        "moe.router": "mlp.gate",
        **{f"moe.experts.{x}": f"mlp.experts.{{expert}}.{x}_proj" for x in MATRICES},
    }
)


def attention(settings: ConfigJson, *, qk_norm: bool, partial_rope: bool = False) -> GqaConfig:
    """Grouped-query attention with half-split RoPE."""
    settings.only("use_sliding_window", False)
    rope = rope_section(settings)
    rope.only("llama_4_scaling_beta", 0)
    heads = settings.count("num_attention_heads")
    kv_heads = settings.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise settings.error("num_key_value_heads", f"which does not divide {heads} heads")
    head_dim = settings.count("head_dim", settings.count("hidden_size") // heads)
    if head_dim % 2 or not head_dim:
        raise settings.error("head_dim", f"and RoPE needs an even head size, not {head_dim}")
    place = rope if rope.has("partial_rotary_factor") else settings
    if not partial_rope:
        place.only("partial_rotary_factor", 1)
    part = place.number("partial_rotary_factor", settings.count("rotary_dim", head_dim) / head_dim)
    rotary_dim = round(part * head_dim)
    if rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
        raise place.error(
            "partial_rotary_factor", f"and RoPE cannot rotate {rotary_dim} of {head_dim} channels"
        )
    return GqaConfig(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        scale=head_dim**-0.5,
        rope=RopeConfig(
            theta=rope_theta(settings), dim=rotary_dim, yarn=yarn(settings), llama3=llama3(settings)
        ),
        qk_norm=qk_norm,
    )


def latent_attention(
    settings: ConfigJson, heads_key: str, norm_eps: float, gain: float, **rope: Any
) -> MlaConfig:
    """Latent attention whose logits YaRN multiplies by `gain` squared. `rope` sets its RoPE."""
    rope_dim, nope_dim = settings.count("qk_rope_head_dim"), settings.count("qk_nope_head_dim")
    if rope_dim % 2:
        raise settings.error("qk_rope_head_dim", "and RoPE needs an even number")
    return MlaConfig(
        heads=settings.count(heads_key),
        scale=(nope_dim + rope_dim) ** -0.5 * gain**2,
        rope=RopeConfig(dim=rope_dim, **rope),
        nope_dim=nope_dim,
        value_dim=settings.count("v_head_dim"),
        rank=settings.count("kv_lora_rank"),
        query_rank=settings.count("q_lora_rank", 0, 0) or None,
        norm_eps=norm_eps,
    )


def rope_section(settings: ConfigJson) -> ConfigJson:
    """RoPE's settings, in the old or the new spelling. The old one wins, as in transformers."""
    old, new = settings.section("rope_scaling"), settings.section("rope_parameters")
    for rope in (old, new):
        rope.only("rope_type", "default", "yarn", "llama3")
        rope.only("type", "default", "yarn", "llama3")
    return ConfigJson({**new.values, **old.values}, (old if old.values else new).prefix)


def rope_theta(settings: ConfigJson) -> float:
    rope = rope_section(settings)
    return (rope if rope.has("rope_theta") else settings).number("rope_theta")


def yarn(settings: ConfigJson) -> Yarn | None:
    rope = rope_section(settings)
    if "yarn" not in (rope.values.get("rope_type"), rope.values.get("type")):
        return None
    factor = rope.number("factor")
    weights = [rope.number(key, 0, zero=True) for key in ("mscale", "mscale_all_dim")]
    above, below = (yarn_gain(factor, weight) for weight in (weights if all(weights) else (1, 0)))
    return Yarn(
        factor=factor,
        context=rope.count(
            "original_max_position_embeddings", settings.count("max_position_embeddings")
        ),
        beta_fast=rope.number("beta_fast", 32),
        beta_slow=rope.number("beta_slow", 1),
        truncate=rope.flag("truncate", True),
        magnitude=rope.number("attention_factor", above / below),
    )


def llama3(settings: ConfigJson) -> Llama3Scaling | None:
    rope = rope_section(settings)
    if "llama3" not in (rope.values.get("rope_type"), rope.values.get("type")):
        return None
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high < low:
        raise rope.error("high_freq_factor", "which is less than low_freq_factor")
    context = rope.count("original_max_position_embeddings")
    return Llama3Scaling(factor=rope.number("factor"), context=context, slow=low, fast=high)


def moe(settings: ConfigJson, experts_key: str, width_key: str, *, renormalize: bool) -> MoeConfig:
    """Experts with softmax routing."""
    experts, top_k = settings.count(experts_key), settings.count("num_experts_per_tok")
    if top_k > experts:
        raise settings.error("num_experts_per_tok", f"more than the {experts} experts")
    routing = Routing(top_k=top_k, renormalize=renormalize)
    return MoeConfig(experts=experts, width=settings.count(width_key), routing=routing)


def clamped_swiglu(settings: ConfigJson) -> Swiglu:
    """gpt-oss's activation, which MiniMax-M3 has too."""
    alpha, limit = settings.number("swiglu_alpha", 1.702), settings.number("swiglu_limit", 7)
    return Swiglu(alpha=alpha, limit=limit, offset=1.0)


def refuse_variants(settings: ConfigJson, attention_bias: bool = False) -> None:
    """Raises unless every layer has full attention, the plain SwiGLU, and no biases but those."""
    settings.only("attention_bias", False, attention_bias)
    settings.only("hidden_act", "silu")
    settings.only("layer_types", ["full_attention"] * settings.count("num_hidden_layers"))


def model(
    settings: ConfigJson, family: str, layers: Sequence[LayerConfig], norm_eps: float = 1e-6
) -> ModelConfig:
    """The decoder around `layers`."""
    return ModelConfig(
        family=family,
        vocab_size=settings.count("vocab_size"),
        hidden_size=settings.count("hidden_size"),
        layers=tuple(layers),
        max_context=settings.count("max_position_embeddings"),
        norm_eps=settings.number("rms_norm_eps", norm_eps),
        tied_head=settings.flag("tie_word_embeddings", False),
    )
