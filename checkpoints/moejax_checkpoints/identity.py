"""Tells whether two sources are the same checkpoint, without reading all of either."""

import hashlib
import os

from moejax_checkpoints.errors import CheckpointError, brief
from moejax_checkpoints.files import MANIFEST, Files

_PATTERNS = (
    "**/*.safetensors", "*config.json", "params.json", "token*.json", "tekken.json", "vocab.json",
    "merges.txt", "*.model", "*.jinja",
)  # fmt: skip
_PIECES, _PIECE = 64, 2**16


def identify(source: str | os.PathLike[str], revision: str | None) -> str:
    """A Hub model's commit, or a digest of a folder's files: whole if small, else 64 pieces each.

    Records of runs hold this, so it must stay the same from release to release.
    """
    files, digest = Files.find(source, revision), hashlib.sha256()
    if files.commit:
        return files.commit
    patterns = [MANIFEST] if files.has(MANIFEST) else _PATTERNS  # A save names its data at random.
    try:
        for path in sorted({path for pattern in patterns for path in files.folder.glob(pattern)}):
            size = path.stat().st_size
            with path.open("rb") as file:
                for start in range(0, size, max(size // _PIECES, _PIECE)):
                    file.seek(start)
                    digest.update(file.read(_PIECE))
            digest.update(b"%d" % size)
    except OSError as error:
        raise CheckpointError(f"cannot read {files.folder}: {brief(error)}") from error
    return digest.hexdigest()
