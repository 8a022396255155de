"""Tasks of the user's own: multiple choice, or generated text that a function scores."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from moejax.engine.runner.params import SamplingParams
from moejax.evals.reasoning import generate_replies, will_reason
from moejax.evals.task import PromptOptions, Sample, generated_sample, make_sample
from moejax.language_model import LanguageModel
from moejax.text.prompts import Prompt
from moejax.utils.arguments import as_json, as_real
from moejax_kernels.errors import ArgumentError, reported_as

_BUDGET = 256
# The keys that a sample has already, and the one metric that is not a mean.
_TAKEN = (
    "id", "group", "prompt", "output", "target", "truncated", "tokens", "digest", "reasoning",
    "max_new_tokens", "drafted", "accepted", "items", "perplexity",
)  # fmt: skip


class Task:
    """A task of your own for `moejax.evaluate`, whose results save and compare like any others.

    Args:
        name: what the results call it. Only runs with the same name can be compared.
        items: dicts with a `prompt`, and optionally an `id` and a `group`. Without `score`, each
            also has `choices`, which continue the prompt exactly as they are written, and an
            `answer`: the right choice or its index.
        score: makes this a generation task. `score(text, item)` returns a boolean, a number, or a
            dict of them by metric.
        stop: strings that end the generated text.
    """

    def __init__(
        self, name: str, items: Iterable[Mapping[str, Any]], *,
        score: Callable[[str, Any], Any] | None = None, stop: str | Iterable[str] = (),
    ) -> None:  # fmt: skip
        if not isinstance(name, str) or not name:
            raise ArgumentError(f"a task's name must be a string; got {name!r:.60}")
        if isinstance(items, str | Mapping) or not isinstance(items, Iterable):
            raise ArgumentError(f"items must be a list of dicts; got {items!r:.60}")
        if score is not None and not callable(score):
            raise ArgumentError(
                f"score must be a function of a text and an item; got {score!r:.60}"
            )
        self.name, self.score, self.items = name, score, dict[str | int, Mapping[str, Any]]()
        self.stop = SamplingParams(max_new_tokens=1, stop=stop).stop
        if self.stop and score is None:
            raise ArgumentError("stop is for a task with a score function, which generates text")
        for index, item in enumerate(items):
            with reported_as(ArgumentError, f"item {index} of {name}", ArgumentError):
                self._add(index, item)
        if not self.items:
            raise ArgumentError(f"{name} has no items")

    def _add(self, index: int, item: Any) -> None:
        needed = ("prompt",) if self.score else ("prompt", "choices", "answer")
        if not isinstance(item, Mapping) or not item.keys() >= set(needed):
            raise ArgumentError(f"it must be a dict with {', '.join(needed)}; got {item!r:.80}")
        id = as_json(item.get("id", index))
        if type(id) not in (str, int) or id in self.items:
            raise ArgumentError(f"its id must be a string or an integer of its own; got {id!r:.60}")
        if self.score is None:
            _right_choice(item)
        self.items[id] = item


@dataclasses.dataclass
class _OwnTask(PromptOptions):
    """A user's task with the options of one evaluation."""

    task: dataclasses.InitVar[Task]
    limit: int | None = None

    def __post_init__(self, task: Task) -> None:
        super().__post_init__()
        self._task, self._items = task, dict(list(task.items.items())[: self.limit])
        self._prompts = {id: self._prompt(item["prompt"]) for id, item in self._items.items()}

    def _prompt(self, given: Any) -> Prompt:
        is_text = isinstance(given, str)
        return [{"role": "user", "content": given}] if self.chat and is_text else as_json(given)

    def _reasons(self, lm: LanguageModel) -> bool:
        """Whether the model reasons before it answers those of the prompts that are chats."""
        prompts = self._prompts.items()
        chats = [(id, one) for id, one in prompts if isinstance(one, list) and one]
        chats = [(id, one) for id, one in chats if isinstance(one[0], Mapping)]
        first = dict(chats[: lm.loaded.plan.limits.max_batch])
        return bool(first) and will_reason(lm, self.encode(lm, first, 0))

    def _fields(self, id: str | int, target: Any) -> dict[str, Any]:
        item = self._items[id]
        content = as_json([item["prompt"], item.get("choices"), target])
        group = None if item.get("group") is None else str(item["group"])
        return {"item": content, "prompt": self._prompts[id], "target": content[2], "group": group}


@dataclasses.dataclass
class ChoiceTask(_OwnTask):
    """As in lm-eval, `acc` takes the likeliest choice, and `acc_norm` divides by its length."""

    metrics: ClassVar[tuple[str, ...]] = ("acc", "acc_norm")

    def run(self, lm: LanguageModel) -> list[Sample]:
        if self.max_new_tokens:
            raise ArgumentError(
                f"{self._task.name} has no option max_new_tokens: it scores choices"
            )
        if self._reasons(lm):
            raise ArgumentError(
                "this model reasons before it answers a chat, so the likelihood of an immediate "
                "answer means nothing; give the task a score function, or turn the reasoning off "
                "with chat_template_kwargs"
            )
        named = [
            (f"item {id}", self._prompts[id], choice)
            for id, item in self._items.items()
            for choice in item["choices"]
        ]
        pairs = lm.loaded.encoder.encode_pairs(named, self.chat_options)
        scores, samples, first = lm.score(*zip(*pairs, strict=True)), [], 0
        for id, item in self._items.items():
            choices, right = list(item["choices"]), _right_choice(item)
            logprobs = np.array(scores[first : first + len(choices)])
            lengths = [len(choice.removeprefix(" ")) or 1 for choice in choices]
            best, tokens = int(logprobs.argmax()), sum(map(len, pairs[first])) - 1
            sample = make_sample(id, output=best, tokens=tokens, **self._fields(id, right))
            samples.append(
                sample
                | {
                    "logprobs": logprobs.tolist(),
                    "acc": int(best == right),
                    "acc_norm": int((logprobs / lengths).argmax() == right),
                }
            )
            first += len(choices)
        return samples


@dataclasses.dataclass
class GenerationTask(_OwnTask):
    """The user's function scores each reply's answer, which is what follows any reasoning."""

    def run(self, lm: LanguageModel) -> list[Sample]:
        self.metrics: tuple[str, ...] = ()
        prompts = self.encode(lm, self._prompts, self.max_new_tokens or _BUDGET)
        ids, reasons, samples = list(self._items), self._reasons(lm), []
        # One batch is scored before the rest is generated, so that a faulty function shows early.
        batch = lm.loaded.plan.limits.max_batch
        for part in filter(lambda part: ids[part], (slice(batch), slice(batch, None))):
            replies = generate_replies(
                lm,
                prompts[part],
                max_new_tokens=self.max_new_tokens,
                default_budget=_BUDGET,
                stop=self._task.stop,
                reasons=reasons,
            )
            for id, reply in zip(ids[part], replies, strict=True):
                fields = self._fields(id, self._items[id].get("answer"))
                samples.append(
                    generated_sample(id, reply, **fields) | self._scores(id, reply.answer)
                )
        return samples

    def _scores(self, id: str | int, text: str) -> dict[str, float]:
        assert self._task.score is not None
        with reported_as(ArgumentError, f"score failed on item {id!r} and {text!r:.60}", Exception):
            result = self._task.score(text, self._items[id])
        named = result if isinstance(result, Mapping) else {"score": result}
        scores = {name: as_json(value) for name, value in named.items()}
        scores = {name: int(one) if type(one) is bool else one for name, one in scores.items()}
        if not scores or not all(math.isfinite(as_real(one)) for one in scores.values()):
            raise ArgumentError(
                f"score must return a boolean, a finite number or a dict of them; for item {id!r} "
                f"it returned {result!r:.60}"
            )
        for name in scores:
            if not isinstance(name, str) or name in _TAKEN:
                raise ArgumentError(f"a metric cannot be called {name!r}")
        self.metrics = self.metrics or tuple(scores)
        if set(scores) != set(self.metrics):
            raise ArgumentError(
                f"score returned {list(scores)} for item {id!r}, and {list(self.metrics)} before"
            )
        return scores


def _right_choice(item: Mapping[str, Any]) -> int:
    """The index of an item's answer. Raises unless it names exactly one of its choices."""
    choices, answer = as_json(item["choices"]), item["answer"]
    is_list = isinstance(choices, Sequence) and not isinstance(choices, str) and len(choices) > 1
    if not is_list or not all(isinstance(choice, str) and choice for choice in choices):
        raise ArgumentError(f"choices must be two or more strings; got {choices!r:.60}")
    if isinstance(answer, str) and choices.count(answer) == 1:
        return choices.index(answer)
    is_index = isinstance(answer, numbers.Integral) and not isinstance(answer, bool)
    if not is_index or not 0 <= answer < len(choices):
        raise ArgumentError(
            f"answer must be one of its {len(choices)} choices, or an index from 0; got "
            f"{answer!r:.60}"
        )
    return int(answer)
