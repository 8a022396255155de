"""What the families in transformers' layout have in common."""

import dataclasses
from collections.abc import Callable, Sequence

from moejax_checkpoints.names import NameTable, Stored
from moejax_checkpoints.settings import Settings
from moejax_kernels import Routing
from moejax_models.config import AttentionConfig, LayerConfig, ModelConfig, MoeConfig


@dataclasses.dataclass(frozen=True)
class Family:
    """How to read one family's checkpoints.

    Attributes:
        architectures: the classes that a config may name.
        prefix: what the text model's tensors start with, in checkpoints that hold more than it.
        skipped: a regular expression for the tensors of those other parts.
    """

    architectures: tuple[str, ...]
    translate: Callable[[Settings], ModelConfig]
    names: NameTable
    prefix: str = ""
    skipped: str | None = None


def in_layer(table: dict[str, str | Stored]) -> dict[str, Stored]:
    """A name table from names within one layer, and tensors' names without `.weight`."""
    entries = {name: Stored(at) if isinstance(at, str) else at for name, at in table.items()}
    return {
        "layers.{layer}." + name: dataclasses.replace(
            at, name=f"model.layers.{{layer}}.{at.name}.weight"
        )
        for name, at in entries.items()
    }


NAMES = {
    "embedding": Stored("model.embed_tokens.weight"),
    "norm": Stored("model.norm.weight"),
    "head": Stored("lm_head.weight"),
} | in_layer(
    {
        "attention_norm": "input_layernorm",
        "mlp_norm": "post_attention_layernorm",
        **{f"attention.{x}": f"self_attn.{x}_proj" for x in "qkvo"},
        **{f"attention.{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
        **{f"mlp.{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
    }
)


def attention(settings: Settings, *, qk_norm: bool, partial_rope: bool = False) -> AttentionConfig:
    """Grouped-query attention with plain RoPE, in the old or the new spelling."""
    settings.only("attention_bias", False)
    settings.only("use_sliding_window", False)
    ropes = [settings.section("rope_scaling"), settings.section("rope_parameters")]
    for rope in ropes:
        rope.only("rope_type", "default")
        rope.only("type", "default")
    heads = settings.count("num_attention_heads")
    kv_heads = settings.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise settings.error("num_key_value_heads", f"which does not divide {heads} heads")
    head_dim = settings.count("head_dim", settings.count("hidden_size") // heads)
    if head_dim % 2 or not head_dim:
        raise settings.error("head_dim", f"and RoPE needs an even head size, not {head_dim}")
    place = next((r for r in ropes if r.has("partial_rotary_factor")), settings)
    if not partial_rope:
        place.only("partial_rotary_factor", 1)
    share = place.number("partial_rotary_factor", settings.count("rotary_dim", head_dim) / head_dim)
    rotary_dim = round(share * head_dim)
    if rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
        raise place.error(
            "partial_rotary_factor", f"and RoPE cannot turn {rotary_dim} of {head_dim} channels"
        )
    theta = next((r for r in ropes if r.has("rope_theta")), settings).number("rope_theta")
    return AttentionConfig(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        scale=head_dim**-0.5,
        rope_theta=theta,
        qk_norm=qk_norm,
        rotary_dim=rotary_dim if rotary_dim < head_dim else None,
    )


def moe(settings: Settings, experts_key: str, width_key: str, *, renormalize: bool) -> MoeConfig:
    """Experts with softmax routing."""
    experts, top_k = settings.count(experts_key), settings.count("num_experts_per_tok")
    if top_k > experts:
        raise settings.error("num_experts_per_tok", f"more than the {experts} experts")
    routing = Routing(top_k=top_k, renormalize=renormalize)
    return MoeConfig(experts=experts, width=settings.count(width_key), routing=routing)


def refuse_variants(settings: Settings) -> None:
    """For a family whose every layer has full attention and the plain SwiGLU."""
    settings.only("hidden_act", "silu")
    settings.only("layer_types", ["full_attention"] * settings.count("num_hidden_layers"))


def model(settings: Settings, family: str, layers: Sequence[LayerConfig]) -> ModelConfig:
    """The decoder around `layers`."""
    return ModelConfig(
        family=family,
        vocab_size=settings.count("vocab_size"),
        hidden_size=settings.count("hidden_size"),
        layers=tuple(layers),
        max_context=settings.count("max_position_embeddings"),
        norm_eps=settings.number("rms_norm_eps", 1e-6),
        tied_head=settings.flag("tie_word_embeddings", False),
    )
