"""The two big models, whole, for eight GPUs: from their shapes alone."""

import collections
import contextlib
import functools
import re

import jax
import numpy as np
import pytest

from moejax import Parallel
from moejax.engine.runner import programs, spmd
from moejax.engine.runner.flat_model import FlatModel
from moejax.engine.runner.inputs import Span, decode_inputs
from moejax.loading import placement
from moejax.loading.abstract_model import AbstractModel
from moejax_models.context import KernelOptions
from moejax_models.decoder import Decoder
from moejax_models.presets import PRESETS
from moejax_models.weights.precision import Precision
from tests.support import simulate, small
from tests.support.compiles import prefill_traces

pytestmark = small.eight_devices

COLLECTIVE = r"\b(all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("


def traced(config, quantize, parallel, tokens):
    """The traces of prefill for `tokens`, or without them of the decode loop for a batch of 16."""
    options, mesh = KernelOptions(parallel=parallel), placement.mesh_for(parallel)
    plan = AbstractModel(functools.partial(Decoder, config), Precision(quantize=quantize), options)
    model = plan.make(
        lambda s: placement.abstract_sharded(plan.abstract(s), plan.shardings[s.name], mesh),
        options,
    )
    flat, table = FlatModel.of(model), np.zeros((16, 256), np.int32)
    own = jax.NamedSharding(mesh, jax.P(mesh.axis_names))
    cache = jax.eval_shape(lambda m: spmd.new_cache(Decoder.empty_cache, (64,), m), flat)
    cache = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=own), cache)
    if tokens:
        return prefill_traces(model, cache, [Span([0])], table[:1], tokens)
    slots, sampling, stops = decode_inputs([None] * 16, config.vocab_size)
    return [programs.decode.jitted.trace(flat, cache, slots, table, sampling, stops, np.int32(1))]


def collectives(jaxpr):
    """Each one that runs, as often as it is called, with its input's shape."""
    for equation in jaxpr.eqns:
        if {"axis_name", "axes"} & equation.params.keys() and re.match(
            "psum|pmax|pmin|all_|ppermute|reduce_scatter", equation.primitive.name
        ):
            yield equation.primitive.name, equation.invars[0].aval.shape
        for value in jax.tree.leaves(equation.params):
            inner = getattr(value, "jaxpr", value)
            if hasattr(inner, "eqns"):
                yield from collectives(inner)


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [0, 8192])
@pytest.mark.parametrize(
    ("name", "quantize", "parallel"),
    [
        ("mistral-large-3", "fp8-block", Parallel(tensor=8)),
        ("minimax-m3", "mxfp8", Parallel(tensor=2, expert=4)),
    ],
)
@pytest.mark.exhaustive(keep=["mistral*-8192", "minimax*-0"])
def test_two_sums_a_layer_and_no_gather_but_of_the_logits(name, quantize, parallel, tokens):
    """Where Triton is installed, the program holds the GPU kernels, compiled for their shards."""
    config, rows = PRESETS[name], tokens or 16
    with simulate.compiled(90) if simulate.AVAILABLE else contextlib.nullcontext():
        traces = traced(config, quantize, parallel, tokens)
        distinct = {id(trace.jaxpr): trace for trace in traces}.values()
        text = "".join(one.lower(lowering_platforms=("cuda",)).as_text() for one in distinct)
    want = {("psum", (rows, config.hidden_size)): 2 * len(config.layers) + 1}  # And the embedding.
    if not tokens:
        want["all_gather", (rows, config.vocab_size // 8)] = 1
    assert collections.Counter(one for trace in traces for one in collectives(trace.jaxpr)) == want
    assert "mhlo.num_partitions = 8" in text
    if simulate.AVAILABLE:
        assert "top_experts" in text
        assert not tokens or "mosaic_gpu" in text
        assert "attend_blocks" not in text  # A shard's sparse prefill is on Mosaic too.


def test_the_compiler_adds_no_collective_and_copies_no_cache():
    (program,) = traced(small.config("minimax-m3"), "mxfp8", Parallel(tensor=2, expert=4), 0)
    compiled = program.lower().compile()
    found = collections.Counter(re.findall(COLLECTIVE, compiled.as_text()))
    assert found == {"all-reduce": 5, "all-gather": 1}
    assert compiled.memory_analysis().alias_size_in_bytes == 64 * 128 * (4 * 64 + 32) * 2
