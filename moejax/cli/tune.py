"""`moejax tune`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from moejax.cli import flags
from moejax.cli.output import write_rows
from moejax.loading.backends import STEP_SIZES
from moejax.loading.options import LoadOptions
from moejax.tuner import cases, run
from moejax.utils import progress
from moejax.utils.tuning_tables import read_table
from moejax_kernels.gemm.tuning import file_name


@flags.with_load_flags(*flags.WEIGHT_OPTIONS, "activations")
def tune(
    options: LoadOptions,
    model: Annotated[str, Argument(help="A Hub id, a folder, a preset, or a shape of bench moe.")],
    output: Annotated[
        str | None, Option(help="The table to make or extend; by default tuning-DEVICE.json.")
    ] = None,
    tokens: Annotated[
        list[int], Option(help="Tokens in a call, rounded up to a power of two; repeatable.")
    ] = STEP_SIZES,
    only: Annotated[str | None, Option(help="linear or experts.")] = None,
    json: flags.Json = False,
) -> None:
    """Find the fastest kernels and tiles for a model's shapes on this GPU, and write a table."""
    device = run.device_to_tune()
    path = Path(output or file_name(device)).expanduser()
    if path.exists():
        read_table(path)  # First, since the config may need a download.
    todo, left = cases.problems_of(model, options, tokens, only)
    for line in (*left, f"Tuning {len(todo)} problems into {path}; run this again to resume."):
        progress.say(line)
    write_rows(run.tune(todo, path), len(todo), json)
