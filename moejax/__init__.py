"""Run and study Mixture-of-Experts language models in JAX. See docs/python.md."""

from moejax.completion import Completion
from moejax.evals.comparison import Comparison, compare
from moejax.evals.evaluation import Evaluation
from moejax.evals.run import evaluate
from moejax.language_model import LanguageModel
from moejax.loading import load, random
from moejax.probes.diagnosis import diverge
from moejax.probes.divergence import Divergence
from moejax.probes.intervention import Intervention
from moejax.probes.trace import Trace
from moejax_kernels.errors import MoejaxError
from moejax_models.parallel import Parallel
from moejax_models.probes import Record

__all__ = [
    "Comparison",
    "Completion",
    "Divergence",
    "Evaluation",
    "Intervention",
    "LanguageModel",
    "MoejaxError",
    "Parallel",
    "Record",
    "Trace",
    "compare",
    "diverge",
    "evaluate",
    "load",
    "random",
]
