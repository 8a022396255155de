"""Tells the two kinds of checkpoint apart."""

import os

from moejax_checkpoints import families
from moejax_checkpoints.checkpoint import Checkpoint
from moejax_checkpoints.errors import CheckpointError
from moejax_checkpoints.files import CONFIG, MANIFEST, Files
from moejax_checkpoints.published import Published
from moejax_checkpoints.saved.reading import Saved


def open_checkpoint(source: str | os.PathLike[str], revision: str | None) -> Checkpoint:
    """Reads the config of a Hub id or a folder."""
    files = Files.find(source, revision)
    if files.has(MANIFEST):
        return Saved(files)
    if not files.has(CONFIG) and any(files.folder.glob(f"data-*/{MANIFEST}")):
        raise CheckpointError(f"the save to {files.folder} has not finished")
    return Published(files, *families.identify(files))
