"""`moejax info`."""

import os
from typing import Annotated

from typer import Argument

from moejax import memory
from moejax.cli import flags
from moejax.cli.output import write
from moejax.describe import describe
from moejax.loading import Plan
from moejax_checkpoints.checkpoint import Checkpoint
from moejax_models.config import with_top_blocks
from moejax_models.presets import PRESETS
from moejax_models.step import KernelOptions
from moejax_models.weights import Precision


def info(
    model: Annotated[str, Argument(help=f"A Hub id, a folder, or one of {', '.join(PRESETS)}.")],
    dtype: flags.Dtype = "bfloat16",
    quantize: flags.Quantize = None,
    activations: flags.Activations = "auto",
    kv_cache: flags.KvCache = "auto",
    top_blocks: flags.TopBlocks = None,
    backend: flags.Backend = "auto",
    max_context: flags.MaxContext = None,
    max_batch: flags.MaxBatch = None,
    cache_bytes: flags.CacheBytes = None,
    revision: flags.Revision = None,
) -> None:
    """Show a model's sizes, the memory it needs and its backends, without loading its weights."""
    options = KernelOptions.parse(activations, kv_cache, flags.parse_backend(backend))
    if model in PRESETS and not os.path.isdir(model):
        config, precision = PRESETS[model], Precision(dtype, quantize)
    else:
        checkpoint = Checkpoint(model, revision)
        config, precision = checkpoint.config, checkpoint.precision(dtype, quantize)
    config = with_top_blocks(config, flags.parse_top_blocks(top_blocks))
    plan = Plan.make(config, precision, options, max_context, max_batch, cache_bytes)
    write(describe(model, plan.outline, plan.limits) + "\n")
    try:
        memory.check_fits(plan.outline, plan.limits.cache_bytes)
    except memory.OutOfMemoryError as error:
        write(f"Here, {error}\n")
