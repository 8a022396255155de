"""The one decoder. Prefill and decode are the same pass over a ragged batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from moejax_kernels import RaggedBatch
from moejax_kernels.paging import locate
from moejax_models.attention import Attention
from moejax_models.cache import Cache, LayerCache, empty_layer
from moejax_models.config import LayerConfig, ModelConfig, MoeConfig
from moejax_models.feed_forward import Mlp, Moe
from moejax_models.latent import LatentAttention
from moejax_models.layers import RMSNorm
from moejax_models.parallel import total
from moejax_models.step import KernelOptions, Step
from moejax_models.vocabulary import Vocabulary
from moejax_models.weights import Scope, Source


class Output(NamedTuple):
    """The final hidden states [T, hidden], the updated cache, and each layer's experts [T, k].

    `kept` has the inputs [T, hidden] of the layers that the caller asked for.
    """

    hidden: jax.Array
    cache: Cache
    routes: tuple[jax.Array | None, ...]
    kept: tuple[jax.Array, ...]


class Layer(nnx.Module):
    def __init__(self, scope: Scope, config: LayerConfig, model: ModelConfig) -> None:
        hidden = model.hidden_size
        self.config, self.residual_scale = config, model.residual_scale
        self.attention_norm = RMSNorm(scope / "attention_norm", hidden, model)
        kind = LatentAttention if config.attention.latent else Attention
        self.attention = kind(scope / "attention", config.attention, model)
        self.mlp_norm = RMSNorm(scope / "mlp_norm", hidden, model)
        if isinstance(config.feed_forward, MoeConfig):
            self.moe = Moe(scope / "moe", config.feed_forward, hidden)
        else:
            self.mlp = Mlp(scope / "mlp", config.feed_forward, hidden)

    @jax.jit  # So that equal layers are traced and lowered once.
    def __call__(
        self, x: jax.Array, cache: LayerCache, step: Step
    ) -> tuple[jax.Array, LayerCache, jax.Array | None]:
        """x [T, hidden] -> [T, hidden], the cache, and the experts chosen [T, k] if any."""
        branch, cache = self.attention(self.attention_norm(x), cache, step)
        x = self._add(x, branch, step)
        if isinstance(self.config.feed_forward, MoeConfig):
            branch, routes = self.moe(self.mlp_norm(x), step)
        else:
            branch, routes = self.mlp(self.mlp_norm(x), step), None
        return self._add(x, branch, step), cache, routes

    def _add(self, x: jax.Array, branch: jax.Array, step: Step) -> jax.Array:
        """Each device computes a term of a branch, and this is the one place where they meet."""
        branch = total(branch, step.options.parallel)
        return (x + branch.astype(jnp.float32) * self.residual_scale).astype(x.dtype)


class Stack(nnx.Module):
    """What a decoder and a draft have in common. Its weights may be one device's share."""

    config: ModelConfig
    options: KernelOptions
    layers: nnx.List[Any]
    norm: RMSNorm

    @property
    def dtype(self) -> str:
        """The dtype of the activations."""
        return self.norm.weight.get_value().dtype.name

    def empty_cache(self, pages: int) -> Cache:
        configs, fp8 = (
            (layer.attention.held for layer in self.layers),
            self.options.kv_cache == "fp8",
        )
        return tuple(empty_layer(config, pages, self.dtype, fp8) for config in configs)

    def step(self, batch: RaggedBatch, rows: int) -> Step:
        return Step(batch, locate(batch, rows)[1], self.options)


class Decoder(Stack):
    def __init__(self, config: ModelConfig, source: Source, options: KernelOptions) -> None:
        self.config, self.options = config, options
        scope, table = Scope(source), (config.vocab_size, config.hidden_size, options.parallel)
        self.embedding = Vocabulary(scope / "embedding", "embedding", *table)
        self.layers = nnx.List(
            Layer(scope / "layers" / i, layer, config) for i, layer in enumerate(config.layers)
        )
        self.norm = RMSNorm(scope / "norm", config.hidden_size, config)
        if not config.tied_head:
            self.head = Vocabulary(scope / "head", "head", *table)

    def __call__(
        self, tokens: jax.Array, batch: RaggedBatch, cache: Cache, keep: Sequence[int] = ()
    ) -> Output:
        """Runs the batch's new tokens [T] after those that the cache already holds."""
        step = self.step(batch, len(tokens))
        x = self.embedding.look_up(tokens)
        x = (x.astype(jnp.float32) * self.config.embedding_scale).astype(x.dtype)
        caches, routes, inputs = [], [], []
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            inputs.append(x)
            x, layer_cache, layer_routes = layer(x, layer_cache, step)
            caches.append(layer_cache)
            routes.append(layer_routes)
        return Output(self.norm(x), tuple(caches), tuple(routes), tuple(inputs[n] for n in keep))

    def logits(self, hidden: jax.Array) -> jax.Array:
        """Final hidden states [T, hidden] -> float32 [T, vocabulary]."""
        head = self.embedding if self.config.tied_head else self.head
        return head(hidden) * self.config.logit_scale
