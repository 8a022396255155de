"""The stored form of a model's config, which stays the same however the model's classes change.

A new field needs a default that means what older files meant. Anything else needs a new version.
"""

import dataclasses
import math
from typing import Annotated, Any, Literal

import msgspec

from moejax_kernels import Routing, Selection, Swiglu
from moejax_models import config as model
from moejax_models.layers.block_sparse import BlockSparseConfig
from moejax_models.layers.delta_net import DeltaNetConfig
from moejax_models.layers.gqa import GqaConfig
from moejax_models.layers.mla import MlaConfig
from moejax_models.layers.token_sparse import TokenSparseConfig

Count = Annotated[int, msgspec.Meta(ge=0)]
_ROPE = "interleaved", "yarn", "llama3", "query_scaling"


class Strict(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    """The base of every stored object. A key that is not known is an error."""


class _Latent(Strict, frozen=True):
    rank: Count
    query_rank: Count | None
    value_dim: Count
    norm_eps: float


class _Indexer(Strict, frozen=True, omit_defaults=True):
    """Only latent attention's indexer has the last three. A `shared` one is an earlier layer's."""

    head_dim: Count
    selection: Selection
    heads: Annotated[int, msgspec.Meta(ge=1)] = 1
    interleaved: bool = False
    shared: bool = False


class _Attention(Strict, frozen=True):
    """Attention over pages. It is latent or sparse if it has a `latent` or an `indexer`."""

    heads: Count
    head_dim: Count
    scale: float
    rope_theta: float
    rotary_dim: Count | None
    interleaved: bool
    yarn: model.Yarn | None
    query_scaling: model.QueryScaling | None
    kv_heads: Count = 1
    llama3: model.Llama3Scaling | None = None
    qk_norm: bool = False
    qk_norm_across_heads: bool = False
    clip: float | None = None
    bias: bool = False
    output_bias: bool = True
    window: Count | None = None
    sinks: bool = False
    output_gate: bool = False
    latent: _Latent | None = None
    indexer: _Indexer | None = None
    dense: bool = False

    @classmethod
    def of(cls, config: Any) -> "_Attention":
        rope, fields = config.rope, _select(config, cls.__struct_fields__)
        fields |= _select(rope, _ROPE) | {"rope_theta": rope.theta, "rotary_dim": rope.dim}
        if isinstance(config, MlaConfig):
            fields["latent"] = _Latent(**_select(config, _Latent.__struct_fields__))
        if isinstance(config, BlockSparseConfig):
            fields["indexer"] = _Indexer(config.index_dim, config.selection)
        if isinstance(config, TokenSparseConfig):
            own = config.index_heads, config.index_interleaved, not config.has_indexer
            fields["indexer"] = _Indexer(config.index_dim, config.selection, *own)
        return cls(**fields)

    def parse(self) -> model.AttentionConfig:
        dim = self.rotary_dim or self.head_dim
        rope = model.RopeConfig(theta=self.rope_theta, dim=dim, **_select(self, _ROPE))
        if self.latent:
            shared = _select(self, ("heads", "scale")) | _fields(self.latent)
            mla = MlaConfig(rope=rope, nope_dim=self.head_dim - dim, **shared)
            if self.indexer is None:
                return mla
            return TokenSparseConfig(
                **vars(mla),
                selection=self.indexer.selection,
                index_dim=self.indexer.head_dim,
                index_heads=self.indexer.heads,
                index_interleaved=self.indexer.interleaved,
                has_indexer=not self.indexer.shared,
                dense=self.dense,
            )
        gqa = GqaConfig(rope=rope, **_select(self, _names(GqaConfig)))
        if self.indexer is None:
            return gqa
        sparse = BlockSparseConfig.over(gqa, self.indexer.head_dim, self.indexer.selection)
        return dataclasses.replace(sparse, dense=self.dense)


class _DeltaNet(Strict, frozen=True):
    heads: Count
    key_heads: Count
    key_dim: Count
    value_dim: Count
    conv_width: Count
    scale: float


class _FeedForward(Strict, frozen=True, omit_defaults=True):
    """A dense MLP, or the experts of an MoE layer if it has `routing`."""

    width: Count
    swiglu: dict[Literal["alpha", "limit", "offset"], float | Literal["infinity"]]
    routing: Routing | None = None
    experts: Count = 0
    bias: bool = False
    selection_bias: bool = False
    float32_router: bool = False
    shared_width: Count = 0
    shared_gate: bool = False

    @classmethod
    def of(cls, config: model.MlpConfig | model.MoeConfig) -> "_FeedForward":
        swiglu = {k: "infinity" if v == math.inf else v for k, v in vars(config.swiglu).items()}
        return cls(**_fields(config, swiglu=swiglu))

    def parse(self) -> model.MlpConfig | model.MoeConfig:
        swiglu = Swiglu(**{key: float(value) for key, value in self.swiglu.items()})
        if self.routing is None:
            return model.MlpConfig(width=self.width, swiglu=swiglu)
        return model.MoeConfig(**_fields(self, swiglu=swiglu))


class _Layer(Strict, frozen=True, omit_defaults=True, kw_only=True):
    """A layer has either `attention` or a `delta_net`."""

    attention: _Attention | None = None
    delta_net: _DeltaNet | None = None
    feed_forward: _FeedForward

    def __post_init__(self) -> None:
        if (self.attention is None) == (self.delta_net is None):
            raise ValueError("a layer needs either `attention` or `delta_net`")

    @classmethod
    def of(cls, config: model.LayerConfig) -> "_Layer":
        feed_forward = _FeedForward.of(config.feed_forward)
        if isinstance(config.attention, DeltaNetConfig):
            return cls(delta_net=_DeltaNet(**_fields(config.attention)), feed_forward=feed_forward)
        return cls(attention=_Attention.of(config.attention), feed_forward=feed_forward)

    def parse(self) -> model.LayerConfig:
        mixer = (
            self.attention.parse() if self.attention else DeltaNetConfig(**_fields(self.delta_net))
        )
        return model.LayerConfig(mixer, self.feed_forward.parse())


class StoredConfig(Strict, frozen=True):
    family: str
    vocab_size: Count
    hidden_size: Count
    layers: tuple[_Layer, ...]
    max_context: Count
    norm_eps: float
    norm_offset: float
    tied_head: bool
    embedding_scale: float
    residual_scale: float
    logit_scale: float

    @classmethod
    def of(cls, config: model.ModelConfig) -> "StoredConfig":
        return cls(**_fields(config, layers=tuple(map(_Layer.of, config.layers))))

    def parse(self) -> model.ModelConfig:
        return model.ModelConfig(**_fields(self, layers=tuple(n.parse() for n in self.layers)))


def _fields(source: Any, **changes: Any) -> dict[str, Any]:
    return _select(source, getattr(source, "__struct_fields__", None) or _names(source)) | changes


def _select(source: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names if hasattr(source, name)}


def _names(kind: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind))
