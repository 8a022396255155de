"""Times the convolution and the delta rule of one recurrent layer, at Qwen3.5's sizes."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from moejax.bench import Row
from moejax.bench.inputs import noise, shuffled_batches
from moejax.bench.timing import copy_bandwidth, seconds, seconds_per_round
from moejax.utils import memory
from moejax.utils.arguments import check_positive
from moejax_kernels import RaggedBatch, causal_conv, gated_delta_rule
from moejax_models.cache import RecurrentState
from moejax_models.layers.delta_net import DeltaNetConfig
from moejax_models.presets import PRESETS
from moejax_models.weights.specs import size_in_bytes

_LAYERS = 30  # As in the model, whose states together do not stay in L2.


def run(batches: Sequence[int], prompt_tokens: Sequence[int], backend: str) -> Iterator[Row]:
    """A prefill row for each length of one prompt, and a decode row for each batch size."""
    check_positive(batch=batches, prompt_tokens=prompt_tokens)
    config = PRESETS["qwen3.5-35b-a3b"].layers[0].attention
    assert isinstance(config, DeltaNetConfig)
    steps = [("prefill", 1, new) for new in prompt_tokens] + [("decode", n, 1) for n in batches]
    for phase, batch, new in steps:
        with memory.out_of_memory_named():
            us, moved = _measure(config, batch, new, backend)
        yield {
            "op": f"delta-net-{phase}",
            "batch": batch,
            "new": new,
            "format": "bfloat16",
            "device": memory.device_name(),
            "us": round(us, 1),
            "gb_s": round(moved / us / 1e3, 1),
            "bandwidth_share": round(moved / us * 1e6 / copy_bandwidth(), 3),
        }


def _measure(config: DeltaNetConfig, count: int, new: int, backend: str) -> tuple[float, int]:
    """A layer's microseconds, and the bytes of its inputs, its output, and its state both ways."""
    rows, layers = count * new, 1 if jax.default_backend() == "cpu" else _LAYERS
    qkv = [noise(n, (rows, size)) for n, size in enumerate(config.channels)]
    filters = [noise(3, (size, config.conv_width)) for size in config.channels]
    beta = jax.nn.sigmoid(noise(4, (rows, config.heads), jnp.float32))
    inputs = qkv, filters, jnp.log(beta) / 16, beta, shuffled_batches(1, count, new, new + 1)[1][0]
    states = [config.empty_cache(0, count, "bfloat16", False) for _ in range(layers)]
    carry = states, jnp.zeros((rows, config.heads, config.value_dim), jnp.bfloat16)

    # Unlike `timing.Rounds`, this loop carries the states, so that they are updated in place.
    @functools.partial(jax.jit, donate_argnums=2)
    def repeat(rounds: jax.Array, inputs: Any, carry: Any) -> Any:
        def one_round(_: jax.Array, carry: Any) -> Any:
            (before, out), after = carry, []
            for state in before:
                # Tied to the last output, no call can be dropped or lifted out of the loop.
                out, state = _layer(backend, state, *lax.optimization_barrier((inputs, out))[0])
                after.append(state)
            return after, out

        return lax.fori_loop(0, rounds, one_round, carry)

    def advance(rounds: int) -> Any:
        nonlocal carry
        return (carry := repeat(rounds, inputs, carry))

    advance(1)
    took = seconds_per_round(lambda rounds: seconds(lambda: advance(rounds)), 4)
    moved = size_in_bytes([qkv, carry[1]]) + 2 * size_in_bytes(carry[0][0])
    return took / layers * 1e6, moved


def _layer(
    backend: str, state: RecurrentState, qkv: Sequence[jax.Array], filters: Sequence[jax.Array],
    log_decay: jax.Array, beta: jax.Array, batch: RaggedBatch,
) -> tuple[jax.Array, RecurrentState]:  # fmt: skip
    mixed, recent = causal_conv(qkv, filters, state.recent, batch, backend=backend)
    q, k, v = (x.reshape(len(x), -1, state.memory.shape[2]) for x in mixed)
    out, after = gated_delta_rule(q, k, v, log_decay, beta, state.memory, batch, backend=backend)
    return out, RecurrentState(recent, after)
