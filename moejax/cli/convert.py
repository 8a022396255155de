"""`moejax convert`."""

import dataclasses
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from moejax.cli import flags
from moejax.cli.output import write
from moejax.language_model import LanguageModel
from moejax.loading import saving
from moejax.loading.loader import load_checkpoint
from moejax.loading.options import LoadOptions
from moejax_checkpoints.orbax.writer import check_source_is_not_rounded


@flags.with_load_flags(*flags.WEIGHT_OPTIONS, "dtype", "layers", "trust_remote_code")
def convert(
    options: LoadOptions,
    model: Annotated[str, Argument(help="A Hub id or a folder.")],
    folder: Annotated[str, Argument(help="Where to save it.")],
    format: Annotated[
        str, Option(help="orbax, or huggingface for the published layout.")
    ] = "orbax",
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a checkpoint that moejax saved there.")
    ] = False,
) -> None:
    """Load a model, quantize it if asked, and save it."""
    # This comes first, since loading may take minutes.
    destination = saving.check_destination(folder, format, overwrite)
    check_source_is_not_rounded(Path(model).expanduser(), destination, options.dtype)
    # Nothing is computed, so no mesh is refused for its activations, and no cache is needed.
    options = dataclasses.replace(options, activations="unquantized", max_context=1, max_batch=1)
    options = dataclasses.replace(options, fold_scales=bool(options.fold_scales))  # Only if asked.
    LanguageModel(load_checkpoint(model, options)).save(
        destination, format=format, overwrite=overwrite
    )
    write(f"{destination}\n")
