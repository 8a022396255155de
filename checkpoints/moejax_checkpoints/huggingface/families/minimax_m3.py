"""MiniMax-M3's text model: block-sparse attention, Gemma norms, a clamped SwiGLU, a shared expert.

Its config has the published spelling or transformers', flat or under `text_config`.
"""

import dataclasses

from moejax_checkpoints.config_json import ConfigJson
from moejax_checkpoints.huggingface.families import common
from moejax_checkpoints.huggingface.names import TensorName
from moejax_kernels import Routing, Selection
from moejax_models.config import LayerConfig, MlpConfig, ModelConfig
from moejax_models.layers.block_sparse import BlockSparseConfig
from moejax_models.layers.gqa import GqaConfig


def translate(settings: ConfigJson) -> ModelConfig:
    settings = settings.text()
    for key, value in _FIXED.items():
        settings.only(key, value)
    sparse, count = settings.section("sparse_attention_config"), settings.count("num_hidden_layers")
    indexed = _kinds(settings, "layer_types", sparse, "sparse_attention_freq", count, default=False)
    routed = _kinds(settings, "mlp_layer_types", settings, "moe_layer_freq", count, default=True)
    sparse.only("sparse_score_type", "max")
    sparse.only("use_sparse_attention", any(indexed))
    no_values = sparse.integers("sparse_disable_index_value")
    if any(index and not off for index, off in zip(indexed, no_values, strict=False)):
        raise sparse.error(
            "sparse_disable_index_value", "and moejax does not implement index values"
        )

    dense = common.attention(settings, qk_norm=True, partial_rope=True)
    block_sparse = _block_sparse(settings, sparse, dense)
    swiglu = common.clamped_swiglu(settings)
    moe = common.moe(settings, "num_local_experts", "intermediate_size", renormalize=True)
    scale = settings.number("routed_scaling_factor", 2)
    moe = dataclasses.replace(
        moe,
        routing=Routing(top_k=moe.routing.top_k, scoring="sigmoid", scale=scale),
        swiglu=swiglu,
        selection_bias=True,
        float32_router=True,
        shared_width=settings.count("shared_intermediate_size"),
    )
    width = 0 if all(routed) else settings.count("dense_intermediate_size")
    mlps = (moe if route else MlpConfig(width=width, swiglu=swiglu) for route in routed)
    layers = list(map(LayerConfig, (block_sparse if index else dense for index in indexed), mlps))
    # transformers saves "silu" here, though the activation is still the clamped one.
    settings.only("hidden_act", "swigluoai", "silu")
    return dataclasses.replace(common.model(settings, "minimax-m3", layers), norm_offset=1.0)


_FIXED = {
    "use_gemma_norm": True,
    "use_qk_norm": True,
    "qk_norm_type": "per_head",
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "n_shared_experts": 1,
    "attention_bias": False,
    "attention_output_gate": False,
}
_KINDS = {
    "layer_types": {"full_attention": False, "indexed_attention": True, "minimax_m3_sparse": True},
    "mlp_layer_types": {"dense": False, "sparse": True},
}


def _kinds(
    settings: ConfigJson, key: str, old: ConfigJson, old_key: str, count: int, default: bool
) -> list[bool]:
    """Whether each layer is sparse, from a list of names or else from a list of 0s and 1s."""
    if names := settings.layer_kinds(key, _KINDS[key], count):
        return [_KINDS[key][name] for name in names]
    flags = old.integers(old_key) or [default] * count
    if len(flags) != count:
        raise old.error(old_key, f"but must list {count} layers")
    return [bool(flag) for flag in flags]


def _block_sparse(settings: ConfigJson, sparse: ConfigJson, dense: GqaConfig) -> BlockSparseConfig:
    def count(old: str, new: str, default: int, least: int = 1) -> int:
        return sparse.count(old, settings.count(new, default, least), least)

    heads = count("sparse_num_index_heads", "index_n_heads", dense.kv_heads)
    head_dim = count("sparse_index_dim", "index_head_dim", 128)
    if heads != dense.kv_heads or head_dim < dense.rope.dim:
        raise settings.error(
            "num_key_value_heads", f"which does not fit {heads} index heads of {head_dim}"
        )
    selection = Selection(
        block_size=count("sparse_block_size", "index_block_size", 128),
        top_k=count("sparse_topk_blocks", "index_topk_blocks", 16),
        first_blocks=sparse.count("sparse_init_block", 0, 0),
        local_blocks=count("sparse_local_block", "index_local_blocks", 1, 0),
    )
    return BlockSparseConfig.over(dense, head_dim, selection)


_MOE = "block_sparse_moe"
NAMES = common.NAMES | common.in_layer(
    {
        **{f"attention.indexer.{x}": f"self_attn.index_{x}_proj" for x in "qk"},
        **{f"attention.indexer.{x}_norm": f"self_attn.index_{x}_norm" for x in "qk"},
        "moe.router": f"{_MOE}.gate",
        "moe.selection_bias": TensorName(f"{_MOE}.e_score_correction_bias"),
        **{
            f"moe.experts.{x}": f"{_MOE}.experts.{{expert}}.{w}" for x, w in common.NUMBERED.items()
        },
        **{f"moe.shared.{x}": f"{_MOE}.shared_experts.{x}_proj" for x in common.MATRICES},
    }
)

FAMILY = common.Family(
    (
        "MiniMaxM3SparseForConditionalGeneration",
        "MiniMaxM3SparseForCausalLM",
        "MiniMaxM3VLForCausalLM",
    ),
    translate,
    NAMES,
    prefix="language_model.",
    skipped=(r"(model\.)?(vision_tower|multi_modal_projector|patch_merge_mlp)\.", r".*mtp\."),
    renames=(
        (r"\.mlp\.(gate|experts|shared_experts)\.", rf".{_MOE}.\1."),
        (r"\.gate\.e_score", ".e_score"),
        (r"\.indexer\.", ".index_"),
    ),
)
