"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3's layer, over the tokens that an indexer selects."""

import dataclasses

from moejax_checkpoints.config_json import ConfigJson
from moejax_checkpoints.huggingface.families import common, deepseek
from moejax_checkpoints.huggingface.names import TensorName
from moejax_models.config import ModelConfig
from moejax_models.layers.token_sparse import TokenSparseConfig

_DEFAULTS = {"first_k_dense_replace": 3, "n_shared_experts": 1}
_LAYER_TYPES = "indexed_attention", "deepseek_sparse_attention"  # transformers' new and old names.


def translate(settings: ConfigJson) -> ModelConfig:
    settings = settings.with_defaults(**_DEFAULTS, index_n_heads=64, n_group=8, topk_group=4)
    config = _model(settings, "deepseek-v3.2", index_interleaved=False)
    for key in ("indexer_types", "index_topk_pattern", "index_topk_freq"):
        if settings.has(key) and not all(_has_indexer(settings)):
            raise settings.error(key, "and only glm_moe_dsa has layers with no indexer")
    return config


def translate_glm(settings: ConfigJson) -> ModelConfig:
    settings = settings.with_defaults(**_DEFAULTS, index_n_heads=32, rms_norm_eps=1e-5)
    config = _model(settings, "glm-moe-dsa", index_interleaved=True)
    layers = []
    for layer, has_indexer in zip(config.layers, _has_indexer(settings), strict=True):
        assert isinstance(layer.attention, TokenSparseConfig)
        attention = dataclasses.replace(layer.attention, has_indexer=has_indexer)
        layers.append(dataclasses.replace(layer, attention=attention))
    return dataclasses.replace(config, layers=tuple(layers))


def _model(settings: ConfigJson, family: str, index_interleaved: bool) -> ModelConfig:
    """The model with an indexer in every layer."""
    settings.only("attention_bias", False)
    settings.only("hidden_act", "silu")
    count = settings.count("num_hidden_layers")
    settings.only("layer_types", *([kind] * count for kind in _LAYER_TYPES))
    common.rope_section(settings).only("llama_4_scaling_beta", 0)
    settings.only("rope_interleave", True)
    settings.only("indexer_rope_interleave", index_interleaved)
    settings.only("num_experts", settings.count("n_routed_experts"))
    settings.count("q_lora_rank")  # The index queries are made from the queries' low-rank form.
    latent = deepseek.attention(settings)
    with settings.attributed_to("index_head_dim"):
        attention = TokenSparseConfig.over(
            latent,
            settings.count("index_topk", 2048),
            index_heads=settings.count("index_n_heads"),
            index_dim=settings.count("index_head_dim", 128),
            index_interleaved=index_interleaved,
        )
    return deepseek.model(settings, family, attention, deepseek.moe(settings))


def _has_indexer(settings: ConfigJson) -> list[bool]:
    """Whether each layer has an indexer: by a list, a pattern such as "FSSF", or a period."""
    count = settings.count("num_hidden_layers")
    key = next(filter(settings.has, ("indexer_types", "index_topk_pattern")), None)
    if key is None:
        key = "index_skip_topk_offset"
        period, offset = settings.count("index_topk_freq", 1, 0) or 1, settings.count(key, 2, 0)
        kinds = ["shared" if max(n - offset + 1, 0) % period else "full" for n in range(count)]
    elif key == "index_topk_pattern" and isinstance(settings.values[key], str):
        kinds = [{"F": "full", "S": "shared"}.get(c, c) for c in settings.text_value(key)]
    else:
        kinds = settings.strings(key)
    if len(kinds) != count or not set(kinds) <= {"full", "shared"}:
        raise settings.error(key, f"but must say of {count} layers whether each is full or shared")
    if kinds[0] == "shared":
        raise settings.error(key, "so the first layer has no selection to reuse")
    return [kind == "full" for kind in kinds]


NAMES = deepseek.NAMES | common.in_layer(
    {
        "attention.indexer.q": "self_attn.indexer.wq_b",
        "attention.indexer.k": "self_attn.indexer.wk",
        "attention.indexer.k_norm": "self_attn.indexer.k_norm",
        "attention.indexer.k_norm.bias": TensorName("self_attn.indexer.k_norm.bias"),
        "attention.indexer.head_weights": "self_attn.indexer.weights_proj",
    }
)

FAMILY = common.Family(("DeepseekV32ForCausalLM",), translate, NAMES)
GLM = common.Family(("GlmMoeDsaForCausalLM",), translate_glm, NAMES)
