"""DeepSeek-V2, V3 and R1, and Kimi-K2: latent attention, grouped routing and shared experts."""

import functools

from moejax_checkpoints.config_json import ConfigJson
from moejax_checkpoints.huggingface.families import common
from moejax_checkpoints.huggingface.names import TensorName
from moejax_kernels import Routing
from moejax_models.config import (
    AttentionConfig,
    LayerConfig,
    MlpConfig,
    ModelConfig,
    MoeConfig,
    QueryScaling,
    yarn_gain,
)
from moejax_models.layers.mla import MlaConfig


def translate(settings: ConfigJson, family: str, v2: bool = False) -> ModelConfig:
    settings = settings.text()
    common.refuse_variants(settings)
    common.rope_section(settings).only("llama_4_scaling_beta", 0)
    return model(settings, family, attention(settings), moe(settings, v2))


def attention(settings: ConfigJson, query_scaling: QueryScaling | None = None) -> MlaConfig:
    section, gain = common.rope_section(settings), 1.0
    if yarn := common.yarn(settings):
        gain = yarn_gain(yarn.factor, section.number("mscale_all_dim", 0, zero=True))
    rope = {
        "theta": common.rope_theta(settings),
        "interleaved": settings.flag("rope_interleave", True),
        "yarn": yarn,
        "query_scaling": query_scaling,
    }
    for key in ("rope_type", "type"):
        section.only(key, "default", "yarn")
    # The makers' code leaves the latents' norms at 1e-6, whatever rms_norm_eps is.
    return common.latent_attention(settings, "num_attention_heads", 1e-6, gain, **rope)


def model(
    settings: ConfigJson, family: str, attention: AttentionConfig, moe: MoeConfig
) -> ModelConfig:
    """A model whose first layers are dense, unless the config lists each layer's kind."""
    settings.only("mlp_bias", False)
    count, period = settings.count("num_hidden_layers"), settings.count("moe_layer_freq", 1)
    first = settings.count("first_k_dense_replace", 0, 0)
    usual = ["dense" if i < first or i % period else "sparse" for i in range(count)]
    kinds = settings.layer_kinds("mlp_layer_types", ("dense", "sparse"), count) or usual
    width = settings.count("intermediate_size") if "dense" in kinds else 0
    mlps = (MlpConfig(width=width) if kind == "dense" else moe for kind in kinds)
    return common.model(settings, family, [LayerConfig(attention, mlp) for mlp in mlps])


def moe(settings: ConfigJson, v2: bool = False) -> MoeConfig:
    settings.only("scoring_func", "softmax", "sigmoid")
    settings.only("topk_method", "greedy", "group_limited_greedy", "noaux_tc")
    method = settings.text_value("topk_method", "greedy" if v2 else "noaux_tc")
    groups = 1 if method == "greedy" else settings.count("n_group", 1)
    experts, width = settings.count("n_routed_experts"), settings.count("moe_intermediate_size")
    with settings.attributed_to("num_experts_per_tok" if groups == 1 else "n_group"):
        routing = Routing(
            top_k=settings.count("num_experts_per_tok"),
            scoring=settings.text_value("scoring_func", "softmax" if v2 else "sigmoid"),
            renormalize=settings.flag("norm_topk_prob", not v2),
            scale=settings.number("routed_scaling_factor", 1 if v2 else 2.5),
            groups=groups,
            top_groups=settings.count("topk_group") if groups > 1 else 1,
            group_rank=1 if method == "group_limited_greedy" else 2,
        )
        routing.check_experts(experts)
    return MoeConfig(
        experts=experts,
        width=width,
        routing=routing,
        selection_bias=method == "noaux_tc",
        shared_width=width * settings.count("n_shared_experts", 0, 0),
    )


NAMES = (common.NAMES | common.MOE_NAMES) | common.in_layer(
    {
        "attention.q_down": "self_attn.q_a_proj",
        "attention.q_norm": "self_attn.q_a_layernorm",
        "attention.q_up": "self_attn.q_b_proj",
        "attention.kv_down": "self_attn.kv_a_proj_with_mqa",
        "attention.kv_norm": "self_attn.kv_a_layernorm",
        "attention.kv_up": "self_attn.kv_b_proj",
        "moe.selection_bias": TensorName("mlp.gate.e_score_correction_bias"),
        **{f"moe.shared.{x}": f"mlp.shared_experts.{x}_proj" for x in common.MATRICES},
    }
)

V2 = common.Family(
    ("DeepseekV2ForCausalLM",), functools.partial(translate, family="deepseek", v2=True), NAMES
)
V3 = common.Family(
    ("DeepseekV3ForCausalLM",), functools.partial(translate, family="deepseek"), NAMES
)
KIMI = common.Family(
    (
        "DeepseekV3ForCausalLM",
        "KimiK25ForConditionalGeneration",
        "Kimi_K25ForConditionalGeneration",
    ),
    functools.partial(translate, family="kimi-k2"),
    NAMES,
    prefix="language_model.",
    skipped=(r"(model\.)?(vision_tower|mm_projector)\.",),
)
