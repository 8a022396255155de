"""The one decoder for all families. Prefill and decode are the same pass over a ragged batch."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from moejax_kernels import RaggedBatch
from moejax_kernels.errors import ArgumentError
from moejax_models import whole_sequences
from moejax_models.cache import AnyLayerCache, Cache
from moejax_models.config import AttentionConfig, LayerConfig, ModelConfig, MoeConfig
from moejax_models.context import KernelOptions, Step
from moejax_models.layers import fused
from moejax_models.layers.embedding import Embedding, Head
from moejax_models.layers.mlp import Mlp
from moejax_models.layers.moe import Moe
from moejax_models.layers.norm import Residual, RMSNorm
from moejax_models.layers.scope import Scope
from moejax_models.parallel.mesh import all_reduce
from moejax_models.user_code import is_ours, layer_caller
from moejax_models.weights.specs import WeightLoader

Hooks = Callable[[int, Step], Step]  # Gives a layer's step its own points and constraints.


class Output(NamedTuple):
    """The result of a forward pass.

    Attributes:
        hidden: [T, hidden], after the final norm.
        points: for each layer and one more, the values that were recorded there. The "input" is
            always among them, since a compiled program keeps only what it uses.
    """

    hidden: jax.Array
    cache: Cache
    points: list[dict[str, jax.Array]]


class Layer(nnx.Module):
    def __init__(self, scope: Scope, config: LayerConfig, model: ModelConfig) -> None:
        hidden, mlp = model.hidden_size, config.feed_forward
        self.options, self.residual_scale = scope.options, model.residual_scale
        self.attention_norm = RMSNorm(scope / "attention_norm", hidden, model)
        self.attention = config.attention.build(scope / "attention", model)
        self.mlp_norm = RMSNorm(scope / "mlp_norm", hidden, model)
        if isinstance(mlp, MoeConfig):
            self.moe = Moe(scope / "moe", mlp, hidden)
            self.local_config = LayerConfig(self.attention.local_config, self.moe.local_config)
        else:
            self.mlp = Mlp(scope / "mlp", mlp, hidden)
            self.local_config = LayerConfig(self.attention.local_config, self.mlp.local_config)

    def __call__(
        self, residual: Residual, cache: AnyLayerCache, step: Step
    ) -> tuple[Residual, AnyLayerCache]:
        """Returns the residual stream after this layer, and the cache with the new tokens."""
        if self.options.parallel.devices > 1 and not is_ours(self.attention):
            raise ArgumentError("an attention module of your own needs a model on one device")
        x, normed, _ = fused.add_norm(residual, self.attention_norm, self.options)
        output, cache, *blocks = self.attention(normed, cache, step)
        for chosen in blocks:  # Sparse attention also returns the blocks that it chose.
            step.point("attention.blocks", chosen)
        residual = self._add(x, output, "attention.output", step)

        if not isinstance(self.local_config.feed_forward, MoeConfig):
            x, normed, _ = fused.add_norm(residual, self.mlp_norm, self.options)
            return self._add(x, self.mlp(normed), "mlp.output", step), cache
        router = self.moe.router if type(self.moe) is Moe else None
        x, normed, logits = fused.add_norm(residual, self.mlp_norm, self.options, router)
        output = self.moe(normed, step) if logits is None else self.moe(normed, step, logits)
        return self._add(x, output, "moe.output", step), cache

    def _add(self, x: jax.Array, branch: Any, name: str, step: Step) -> Residual:
        """Adds a branch, or a tuple of its terms, to x. This is the layer's only all-reduce."""
        terms = tuple(term.astype(x.dtype) for term in jax.tree.leaves(branch))
        if self.options.parallel.devices > 1 or step.point.watches(name):
            total = all_reduce(sum(terms[1:], terms[0]), self.options.parallel)
            terms = (step.point(name, total),)
        return Residual(x, terms, self.residual_scale)


class LayerStack(nnx.Module):
    """What a decoder and a draft model have in common."""

    config: ModelConfig
    options: KernelOptions
    layers: nnx.List[Any]
    dtype: str  # The dtype of the activations.

    def empty_cache(self, pages: int, slots: int = 1, allow_fp8: bool = True) -> Cache:
        """One device's cache, in which recurrent layers have the states of `slots` sequences.

        A user's attention gets the cache of the one that it replaced.
        """
        fp8 = allow_fp8 and self.options.kv_cache == "fp8"
        configs = (local_attention(layer) for layer in self.layers)
        return tuple(config.empty_cache(pages, slots, self.dtype, fp8) for config in configs)


class Decoder(LayerStack):
    def __init__(self, config: ModelConfig, loader: WeightLoader, options: KernelOptions) -> None:
        self.config, self.options, scope = config, options, Scope(loader, options)
        self.embedding = Embedding(scope / "embedding", config.vocab_size, config.hidden_size)
        self.layers = nnx.List(
            Layer(scope / "layers" / i, layer, config) for i, layer in enumerate(config.layers)
        )
        self.norm = RMSNorm(scope / "norm", config.hidden_size, config)
        self.dtype = self.norm.weight.get_value().dtype.name
        if not config.tied_head:
            self.head = Head(scope / "head", config.vocab_size, config.hidden_size)

    def __call__(
        self, inputs: jax.Array, batch: RaggedBatch, cache: Cache, hooks: Hooks | None = None,
        rematerialize: bool = False,
    ) -> Output:  # fmt: skip
        """Runs the batch's new tokens after those that the cache already holds.

        `inputs` are token ids [T], or their embeddings [T, hidden]. With `rematerialize`, a
        backward pass keeps only each layer's input, and computes the rest again.
        """
        residual = Residual(self.embed(inputs) if inputs.ndim == 1 else inputs)
        shared, call_layer = Step.of(batch, len(inputs)), layer_caller(rematerialize)
        steps = [hooks(n, shared) if hooks else shared for n in range(len(self.layers) + 1)]
        caches: list[AnyLayerCache] = []
        points: list[dict[str, jax.Array]] = []
        shares_selections = any(one.attention.reuses_selection for one in self.config.layers)
        for layer, layer_cache, step in zip(self.layers, cache, steps[:-1], strict=True):
            residual, value, step = _enter(residual, step)
            if shares_selections:
                step = _with_selection(step, layer, points[-1] if points else {})
            (residual, layer_cache), recorded = call_layer(layer, residual, layer_cache, step)
            caches.append(layer_cache)
            points.append({"input": value, **recorded})
        residual, value, step = _enter(residual, steps[-1])
        hidden = step.point("final", fused.add_norm(residual, self.norm, self.options)[1])
        return Output(hidden, tuple(caches), [*points, {"input": value, "final": hidden}])

    def embed(self, tokens: jax.Array) -> jax.Array:
        """Token ids [...] -> the first layer's input [..., hidden]."""
        x = self.embedding(tokens.reshape(-1)).reshape(*tokens.shape, -1)
        return (x.astype(jnp.float32) * self.config.embedding_scale).astype(x.dtype)

    def logits(self, hidden: jax.Array) -> jax.Array:
        """Final hidden states [T, hidden] -> float32 [T, vocabulary]."""
        head = self.embedding.attend if self.config.tied_head else self.head
        return head(hidden) * self.config.logit_scale

    def unembed(self, x: jax.Array) -> jax.Array:
        """The last norm and the head: a residual stream [T, hidden] -> float32 [T, vocabulary]."""
        return self.logits(fused.add_norm(Residual(x), self.norm, self.options)[1])

    def forward(
        self, inputs: Any, mask: Any = None, *, values: str | Iterable[str] | None = None,
        add: Mapping[str, Any] | None = None,
    ) -> Any:  # fmt: skip
        """The float32 logits [B, T, vocabulary] of whole sequences, for JAX to differentiate.

        Args:
            inputs: token ids [B, T], or what `embed` makes of them. For one sequence, B may be left
                out, here and in all the other arrays.
            mask: [B, T], which is 0 for padding. Padding takes no position and gives zeros.
            values: names of points, which may have wildcards. With them, the result is the logits
                and a dict of each point's values [B, T, ...].
            add: by name, arrays [B, T, ...] that are added to points. The gradient by such an array
                is the gradient by that activation.
        """
        result = whole_sequences.run(self, inputs, mask, values or (), add or {})
        logits = result.packing.unpack(self.logits(result.hidden))
        return logits if values is None else (logits, result.values)

    def loss(
        self, tokens: Any, mask: Any = None, *, weights: Any = None, embeddings: Any = None,
        values: str | Iterable[str] | None = None, add: Mapping[str, Any] | None = None,
    ) -> Any:  # fmt: skip
        """The mean cross-entropy of each token after the earlier ones. It never holds all logits.

        Args:
            tokens: token ids [B, T] or [T].
            weights: [B, T], how much the prediction of each token counts, such as 0 in a prompt.
            embeddings: [B, T, hidden], the model's input in place of the tokens' own.
            mask, values, add: as for `forward`.
        """
        inputs = tokens if embeddings is None else embeddings
        result = whole_sequences.run(self, inputs, mask, values or (), add or {})
        loss = whole_sequences.next_token_loss(self, result, tokens, weights)
        return loss if values is None else (loss, result.values)


def local_attention(layer: nnx.Module) -> AttentionConfig:
    """The attention config of one device, from a layer or from the layer that a user wrapped."""
    configs = (vars(module).get("local_config") for _, module in nnx.iter_modules(layer))
    return next(config.attention for config in configs if isinstance(config, LayerConfig))


def _with_selection(step: Step, layer: nnx.Module, before: dict[str, jax.Array]) -> Step:
    """Has a layer record its selection, and gives it that of the layer `before` if it reuses it."""
    previous = before.get("attention.blocks") if local_attention(layer).reuses_selection else None
    point = dataclasses.replace(step.point, recorded=step.point.recorded | {"attention.blocks"})
    return dataclasses.replace(step, point=point, previous_selection=previous)


def _enter(residual: Residual, step: Step) -> tuple[Residual, jax.Array, Step]:
    """Applies the point "input" outside the layer, so that equal layers still share one trace.

    Returns the stream that enters the layer, the point's value, and the step without that point.
    """
    value, point = residual.sum(), step.point
    if point.changes("input"):
        capturing, captured = step.capturing("input")
        residual = Residual(capturing.point("input", value))
        value = captured["input"]
    return residual, value, dataclasses.replace(step, point=point.without("input"))
