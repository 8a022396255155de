"""Run and study Mixture-of-Experts language models in JAX. See docs/python.md."""

from moejax.completion import Completion
from moejax.evals.comparison import Comparison, compare
from moejax.evals.evaluation import Evaluation
from moejax.evals.run import evaluate
from moejax.language_model import LanguageModel
from moejax.loading import load, random
from moejax_kernels.errors import MoejaxError
from moejax_models.parallel import Parallel

__all__ = [
    "Comparison",
    "Completion",
    "Evaluation",
    "LanguageModel",
    "MoejaxError",
    "Parallel",
    "compare",
    "evaluate",
    "load",
    "random",
]
