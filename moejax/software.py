"""The software that can change a result."""

import importlib.metadata
import platform

_PACKAGES = (
    "moejax",
    "jax",
    "jaxlib",
    "flax",
    "transformers",
    "tokenizers",
    "triton",
    "jax-triton",
)


def versions() -> dict[str, str]:
    """Python's, and those of the packages that are installed."""
    installed = (
        found for name in _PACKAGES for found in importlib.metadata.distributions(name=name)
    )
    return {"python": platform.python_version(), **{d.name: d.version for d in installed}}
