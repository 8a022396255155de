"""Sizes the cache, and refuses a model that does not fit before any of it is loaded."""

import functools
from collections.abc import Sequence

import jax

from moejax.engine.runner import limits
from moejax.engine.runner.limits import LOGIT_ROWS, PREFILL_CHUNK, Limits
from moejax.loading.options import LoadOptions
from moejax.utils.memory import OutOfMemoryError, device_name, free_bytes, show_bytes
from moejax_kernels.errors import ArgumentError, check_integer
from moejax_models import sizes
from moejax_models.cache import PAGE_SIZE, pages_for
from moejax_models.config import MlpConfig, ModelConfig, MoeConfig
from moejax_models.decoder import LayerStack
from moejax_models.weights.specs import size_in_bytes

DEFAULT_CONTEXT = 32768
_CPU_CACHE_BYTES = 2**30


def plan_limits(
    shards: Sequence[LayerStack], options: LoadOptions, together: bool = False
) -> Limits:
    """Fills in the limits that the options leave open, for a device's shard of a model and a draft.

    The shards may be abstract. With `together`, every process of the mesh makes this call.
    """
    model, on_cpu = shards[0], jax.default_backend() == "cpu"
    max_context, cache_bytes = options.max_context, options.cache_bytes
    one, two = (
        [jax.eval_shape(functools.partial(shard.empty_cache, pages)) for shard in shards]
        for pages in (1, 2)
    )
    page_bytes = size_in_bytes(two) - size_in_bytes(one)
    max_batch = (16 if on_cpu else 128) if options.max_batch is None else options.max_batch
    check_integer("max_batch", max_batch, 1)
    if max_context is not None:
        check_integer("max_context", max_context, 1, model.config.max_context)
    context = max_context or min(model.config.max_context, DEFAULT_CONTEXT)
    min_pages = pages_for(max_context or 1)
    scratch = sum(scratch_bytes(shard.config, max_batch, context) for shard in shards)
    devices, slot_bytes = model.options.parallel.devices, sizes.state_bytes(model)
    if cache_bytes is not None:
        check_integer("cache_bytes", cache_bytes, 1)
        budget = cache_bytes
    elif on_cpu:
        budget = _CPU_CACHE_BYTES // devices
    else:
        free = (free_bytes(devices) or 0) - size_in_bytes(shards)
        budget = limits.cache_budget(free, limits.PLANNED_FRACTION, scratch)
    if slot_bytes and options.max_batch is None:  # By default, the states take at most half.
        while max_batch > 1 and max_batch * slot_bytes > budget // 2:
            max_batch //= 2
        max_batch = limits.agreed_pages(max_batch, devices) if together else max_batch
    state_bytes = limits.state_slots(max_batch) * slot_bytes

    def pages_in(size: int) -> int:
        """If all layers are recurrent, pages take no memory."""
        return size // page_bytes if page_bytes else max_batch * pages_for(context)

    if cache_bytes is None:
        room = max(pages_in(max(budget - state_bytes, budget // 4)), min_pages)
        room = limits.agreed_pages(room, devices) if together else room
        pages = min(room, max_batch * pages_for(context))
    else:
        pages = room = pages_in(cache_bytes - state_bytes)
        if cache_bytes < (least := min_pages * page_bytes + state_bytes):
            states = f" and the recurrent states of max_batch {max_batch}" * bool(slot_bytes)
            raise ArgumentError(
                f"cache_bytes is {cache_bytes:,}, but {max_context or PAGE_SIZE:,} tokens{states} "
                f"need {least:,}"
            )
    context, per_call = min(context, pages * PAGE_SIZE), cache_bytes is None and not on_cpu
    counts = int(context), int(max_batch), int(pages), page_bytes, scratch
    return Limits(*counts, per_call, spare_pages=int(room - pages), slot_bytes=slot_bytes)


def scratch_bytes(config: ModelConfig, max_batch: int, max_context: int) -> int:
    """An upper estimate of the largest step's activations. A GPU test compares it with XLA's."""

    def mlp_floats(mlp: MlpConfig | MoeConfig) -> int:
        if isinstance(mlp, MlpConfig):
            return 2 * mlp.width
        return mlp.routing.top_k * (config.hidden_size + 2 * mlp.width) + 2 * mlp.shared_width

    widest = max(
        max(layer.attention.scratch_floats(max_context), mlp_floats(layer.feed_forward))
        for layer in config.layers
    )
    # Sampling holds the logits, and for top-k and top-p a few masked or summed copies of them.
    sampling = max(LOGIT_ROWS, 6 * max_batch) * config.vocab_size
    return 4 * (PREFILL_CHUNK * (widest + 4 * config.hidden_size) + sampling)


def check_fits(model: object, cache_bytes: int, devices: int = 1) -> None:
    """Raises if abstract weights and a cache need more than is free on each device."""
    weights, free = size_in_bytes(model), free_bytes(devices)
    if free is not None and weights + cache_bytes > free:
        advice = "quantize it, shard it over more devices, or lower max_context or cache_bytes"
        if jax.default_backend() == "gpu":
            advice += "; JAX takes 75% of a GPU unless XLA_PYTHON_CLIENT_MEM_FRACTION says more"
        raise OutOfMemoryError(
            f"the model does not fit: it needs {show_bytes(weights)} for weights and "
            f"{show_bytes(cache_bytes)} for the cache, and {device_name()} has "
            f"{show_bytes(free)} free{f' on each of {devices}' * (devices > 1)} ({advice})"
        )
