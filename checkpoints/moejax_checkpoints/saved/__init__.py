"""moejax's own checkpoints: a manifest, a tokenizer and Orbax weights. See docs/saving.md."""

import functools
import logging
from typing import Any

VERSION = 1
DATA = r"data-[0-9a-f]{8}"  # The name of the folder that the manifest points at.


@functools.cache
def orbax() -> Any:
    """Orbax, which takes a second to import."""
    import orbax.checkpoint

    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(_worth_showing)
    return orbax.checkpoint


def _worth_showing(record: logging.LogRecord) -> bool:
    """Drops a warning that every save gives, and a failed save's traceback for each array."""
    text = f"{record.getMessage()} {record.exc_info[1] if record.exc_info else ''}"
    return "Skipping merge of OCDBT" not in text and "Error writing local file" not in text


def checkpointer() -> Any:
    """A folder for each array, so that no file names another; 4 GB on the host at a time."""
    handler = orbax().PyTreeCheckpointHandler(use_ocdbt=False, save_device_host_concurrent_gb=4)
    return orbax().Checkpointer(handler)
