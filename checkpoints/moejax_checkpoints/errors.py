"""The error for a checkpoint that cannot be loaded."""

from moejax_kernels.errors import MoejaxError


class CheckpointError(MoejaxError):
    """A checkpoint is missing, damaged, or uses something that moejax does not implement."""


def brief(error: BaseException) -> str:
    """Another library's error, on one line."""
    return " ".join(str(error).split())[:300] or type(error).__name__
