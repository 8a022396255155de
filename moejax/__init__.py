"""Run and study Mixture-of-Experts language models in JAX. See docs/python.md."""

from moejax.completion import Completion
from moejax.language_model import LanguageModel
from moejax.loading import load, random
from moejax_kernels.errors import MoejaxError

__all__ = ["Completion", "LanguageModel", "MoejaxError", "load", "random"]
