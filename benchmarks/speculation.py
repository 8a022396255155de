"""Times the parts of a round of speculation in MiniMax-M3.

python benchmarks/speculation.py [--tensor N] [--expert N] [--context N]

It times one device's shard of one sequence's work, on seeded weights: the target in exact MXFP8,
and the Eagle3 in bfloat16. The links between devices are not counted.
"""

import argparse
import dataclasses
import functools
import json

import jax
import jax.numpy as jnp
from jax import lax

from moejax import Parallel
from moejax.bench.inputs import noise
from moejax.bench.single_shard import first_shard
from moejax.bench.timing import seconds, seconds_per_round
from moejax.loading.abstract_model import AbstractModel
from moejax.loading.loader import random_reader
from moejax.utils.memory import device_name
from moejax_kernels import RaggedBatch
from moejax_kernels.paging import value_dtype
from moejax_models import presets
from moejax_models.config import LayerConfig, MlpConfig, RopeConfig
from moejax_models.context import KernelOptions, Step
from moejax_models.decoder import Decoder
from moejax_models.eagle import Draft, DraftConfig
from moejax_models.layers.gqa import GqaConfig
from moejax_models.layers.norm import Residual
from moejax_models.weights.precision import Precision

DRAFT_TOKENS, CALLS = 3, 16
parser = argparse.ArgumentParser(description=__doc__)
for flag, default in (("--tensor", 1), ("--expert", 1), ("--context", 32768), ("--rounds", 8)):
    parser.add_argument(flag, type=int, default=default)
flags = parser.parse_args()
options = KernelOptions(parallel=Parallel(tensor=flags.tensor, expert=flags.expert))
pages = -(-flags.context // 128)

config = presets.preset("minimax-m3", layers=2, first_layer=2)  # A dense layer and a sparse one.
attention = GqaConfig(
    heads=64, kv_heads=64, head_dim=128, scale=128**-0.5, rope=RopeConfig(theta=5e6, dim=128)
)
body = dataclasses.replace(
    config, layers=(LayerConfig(attention, MlpConfig(width=18432)),), norm_offset=0.0
)
eagle3 = DraftConfig(body=body, taps=(2, 30, 57), tap_norm="each")
target, draft = (
    shard.build("Generating weights", random_reader(shard, 0))
    for shard in (
        first_shard(
            AbstractModel(functools.partial(Decoder, config), Precision(quantize="mxfp8"), options)
        ),
        first_shard(AbstractModel(functools.partial(Draft, eagle3), Precision(), options)),
    )
)


def filled(cache):
    return jax.tree.map(lambda a: noise(0, a.shape, value_dtype(a)).view(a.dtype), cache)


def time_us(call, cache, tokens):
    """Of `call(models, x, cache, batch) -> (out, cache)`, on other experts each time."""
    table = jnp.arange(pages, dtype=jnp.int32)[None]
    batch = RaggedBatch(jnp.array([0, tokens]), jnp.array([flags.context]), table)
    inputs = [noise(seed, (tokens, config.hidden_size)) for seed in range(CALLS)]

    @functools.partial(jax.jit, donate_argnums=2)
    def repeat(rounds, models, cache, inputs, batch):
        def one_round(index, state):
            cache, outs = state[0], []
            for x in inputs:
                # The weights too, or XLA would merge all the calls' matmuls with one matrix.
                x, own, _ = lax.optimization_barrier((x, models, index))
                out, cache = call(own, x, cache, batch)
                outs.append(out)
            return cache, outs

        like = jax.eval_shape(call, models, inputs[0], cache, batch)[0]
        return lax.fori_loop(
            0, rounds, one_round, (cache, [jax.tree.map(jnp.zeros_like, like)] * CALLS)
        )

    held = [filled(cache)]

    def run(rounds):
        held[0], outs = repeat(rounds, (target, draft), held[0], inputs, batch)
        return outs

    run(1)
    took = seconds_per_round(lambda rounds: seconds(lambda: run(rounds)), flags.rounds, runs=3)
    return took / CALLS * 1e6


def layer(number, models, x, cache, batch):
    residual, cache = models[0].layers[number](Residual(x, (x,)), cache, Step.of(batch, len(x)))
    return (residual.x, *residual.terms), cache


def draft_step(models, x, cache, batch):
    return models[1](models[0], jnp.zeros(len(x), jnp.int32), x, batch, cache)


parts = {
    "dense layer": (functools.partial(layer, 0), target.empty_cache(pages)[0]),
    "sparse layer": (functools.partial(layer, 1), target.empty_cache(pages)[1]),
    "head": (lambda models, x, cache, _: (models[0].logits(x).argmax(1), cache), ()),
    "draft step": (draft_step, draft.empty_cache(pages)),
}
for name, (call, cache) in parts.items():
    for tokens in (1, DRAFT_TOKENS + 1):
        row = {"part": name, "tokens": tokens, "device": device_name()}
        print(json.dumps(row | {"us": round(time_us(call, cache, tokens), 1)}), flush=True)
