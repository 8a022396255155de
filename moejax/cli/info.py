"""`moejax info`."""

from typing import Annotated

from typer import Argument

from moejax import memory
from moejax.cli import flags
from moejax.cli.output import write
from moejax.describe import describe
from moejax.plan import Plan, open_source, precision_for
from moejax.tuner.files import read_table
from moejax_models.config import with_top_blocks
from moejax_models.presets import PRESETS
from moejax_models.step import KernelOptions


def info(
    model: Annotated[str, Argument(help=f"A Hub id, a folder, or one of {', '.join(PRESETS)}.")],
    dtype: flags.Dtype = "bfloat16",
    quantize: flags.Quantize = None,
    exclude: flags.Exclude = None,
    fold_scales: flags.FoldScales = False,
    activations: flags.Activations = "auto",
    kv_cache: flags.KvCache = "auto",
    top_blocks: flags.TopBlocks = None,
    backend: flags.Backend = "auto",
    tuning: flags.Tuning = None,
    max_context: flags.MaxContext = None,
    max_batch: flags.MaxBatch = None,
    cache_bytes: flags.CacheBytes = None,
    revision: flags.Revision = None,
) -> None:
    """Show a model's sizes, the memory it needs and its backends, without loading its weights."""
    options = KernelOptions.parse(
        activations, kv_cache, flags.parse_backend(backend), read_table(tuning)
    )
    checkpoint, config = open_source(model, revision)
    plan = Plan.make(
        with_top_blocks(config, flags.parse_top_blocks(top_blocks)),
        precision_for(checkpoint, dtype, quantize, exclude or (), fold_scales),
        checkpoint.expected if checkpoint else lambda spec: None,
        options,
        (max_context, max_batch, cache_bytes),
    )
    write(describe(model, plan.outline, plan.limits) + "\n")
    try:
        memory.check_fits(plan.outline, plan.limits.cache_bytes)
    except memory.OutOfMemoryError as error:
        write(f"Here, {error}\n")
