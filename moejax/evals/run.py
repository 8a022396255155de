"""Runs a task on a model, and sums up its samples."""

import copy
import dataclasses
import functools
import os
import time
from collections.abc import Iterable, Mapping
from typing import Any

from moejax.evals import provenance, statistics
from moejax.evals.custom import ChoiceTask, GenerationTask, Task
from moejax.evals.evaluation import VERSION, Evaluation
from moejax.evals.gsm8k import Gsm8k
from moejax.evals.mmlu import Mmlu
from moejax.evals.perplexity import Perplexity
from moejax.evals.retrieval import Retrieval
from moejax.evals.task import DATE, PreparedTask, Sample
from moejax.language_model import LanguageModel, Tools
from moejax.probes.intervention import Intervention
from moejax.probes.request_probe import Job
from moejax.utils import software
from moejax.utils.arguments import as_json, as_tuple
from moejax_kernels.errors import ArgumentError, check_choice, check_integer

TASKS: dict[str, type[PreparedTask]] = {
    "gsm8k": Gsm8k,
    "mmlu": Mmlu,
    "perplexity": Perplexity,
    "retrieval": Retrieval,
}
OPTIONS = {field.name for task in TASKS.values() for field in dataclasses.fields(task)}
_MINIMUMS = {"limit": 1, "shots": 0, "max_new_tokens": 1, "seed": 0}


def evaluate(
    lm: LanguageModel,
    task: str | Task,
    data: str | os.PathLike[str] | None = None,
    limit: int | None = None,
    *,
    shots: int | None = None,
    chat: bool = False,
    tools: Tools = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    max_new_tokens: int | None = None,
    seed: int | None = None,
    subjects: str | Iterable[str] | None = None,
    window: int | None = None,
    lengths: int | Iterable[int] | None = None,
    depths: float | Iterable[float] | None = None,
    repeats: int | None = None,
    intervention: Intervention | None = None,
) -> Evaluation:
    """Measures a model's accuracy. An option that the task does not have is refused.

    Args:
        lm: a model with a tokenizer.
        task: "gsm8k", "mmlu", "perplexity", "retrieval", or a `moejax.Task` of your own.
        data: a folder or file; without it, gsm8k and mmlu come from the Hub.
        limit: the most items. mmlu's subjects take turns at them.
        shots: solved examples before each item: by default 5 for gsm8k, and 0 for mmlu.
        chat: whether prompts go through the chat template, with each shot as a pair of turns.
        tools: with `chat`, the JSON schemas of the functions that the model may call.
        chat_template_kwargs: with `chat`, further variables for the chat template, such as
            `{"enable_thinking": False}`.
        max_new_tokens: a reply's budget, with its reasoning. By default it is 256 for gsm8k and 32
            for retrieval; a reply that reasons gets 32,768, or as much as fits `max_context`.
        seed: draws gsm8k's shots and retrieval's texts. The default, 1234, is lm-eval's.
        subjects: the mmlu subjects to run. By default, all of them.
        window: perplexity's window in tokens: by default 2,048, or `max_context` if that is less.
        lengths: retrieval's lengths in tokens: by default 1,024, 4,096, ... and `max_context`.
        depths: where retrieval's fact lies, from 0 to 1: by default at five even steps.
        repeats: retrieval's items for each length and depth: by default 4.
        intervention: applies to every item, and is recorded in the results.
    """
    options = {k: v for k, v in locals().items() if k in OPTIONS}
    if not isinstance(lm, LanguageModel):
        raise ArgumentError(f"evaluate takes a model from moejax.load; got {lm!r:.60}")
    lm.loaded.probes([Job(1, intervention)])  # Raises unless the intervention fits the model.
    intervened = copy.copy(lm)
    intervened.intervention = intervention
    return run(intervened, task.name if isinstance(task, Task) else task, prepare(task, options))


def prepare(task: str | Task, options: Mapping[str, Any]) -> PreparedTask:
    """Checks the options, of which None and False are not given, and reads the data."""
    kind: Any
    if isinstance(task, Task):
        name, kind = task.name, ChoiceTask if task.score is None else GenerationTask
        make: Any = functools.partial(kind, task)
    else:
        check_choice("task", task, tuple(TASKS))
        name, make, kind = task, TASKS[task], TASKS[task]
    given = {key: value for key, value in options.items() if value is not None}
    if not given.get("chat", True):
        del given["chat"]
    known = [field.name for field in dataclasses.fields(kind)]
    for key, value in given.items():
        if key not in known:
            raise ArgumentError(f"{name} has no option {key}; it has {', '.join(known)}")
        if key in _MINIMUMS:
            check_integer(key, value, _MINIMUMS[key])
            given[key] = int(value)
        elif key in ("subjects", "lengths", "depths"):
            given[key] = as_tuple(value)
            if not given[key]:
                raise ArgumentError(f"{key} is empty")
    return make(**given)


def run(lm: LanguageModel, name: str, task: PreparedTask) -> Evaluation:
    if lm.tokenizer is None:
        raise ArgumentError(f"{name} needs a tokenizer, and this model has none")
    model = provenance.model_record(lm)
    start = time.perf_counter()
    samples = task.run(lm)
    groups: dict[str, list[Sample]] = {}
    for sample in samples:
        if sample["group"] is not None:
            groups.setdefault(sample["group"], []).append(sample)
    tokens = [sample["tokens"] for sample in samples]
    drafted, accepted = (sum(s.get(key, 0) for s in samples) for key in ("drafted", "accepted"))
    results = {
        "version": VERSION,
        "task": name,
        "items": len(samples),
        "metrics": {metric: statistics.summarize(metric, samples) for metric in task.metrics},
        "groups": {
            group: {"items": len(own)}
            | {metric: statistics.summarize(metric, own)["value"] for metric in task.metrics}
            for group, own in groups.items()
        },
        "truncated": sum(sample["truncated"] for sample in samples),
        **provenance.dropped_shares(lm.model.config, tokens),
        "acceptance_rate": accepted / drafted if drafted else None,
        "seconds": round(time.perf_counter() - start, 1),
        "model": model,
        "settings": _settings(task, samples),
        "versions": software.versions(),
    }
    # Through JSON, so that they are the same before and after a save.
    return Evaluation(*as_json([results, samples]))


def _settings(task: PreparedTask, samples: list[Sample]) -> dict[str, Any]:
    """The task's options, and those that were settled only when it ran on the model."""
    settings = {"seed": None, **{f.name: getattr(task, f.name) for f in dataclasses.fields(task)}}
    if "max_new_tokens" in samples[0]:
        settings["max_new_tokens"] = max(sample["max_new_tokens"] for sample in samples)
    return settings | {
        "date": DATE.isoformat() if settings.get("chat") else None,
        "reasoning": any(sample.get("reasoning") is not None for sample in samples),
    }
