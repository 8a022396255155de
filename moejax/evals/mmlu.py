"""Multiple choice in 57 subjects, by the likeliest letter, with lm-eval's prompts."""

import collections
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from moejax.evals import data
from moejax.evals.task import Sample, few_shot, make_sample
from moejax.language_model import LanguageModel, encode_pairs
from moejax_kernels.errors import ArgumentError

_LETTERS = "ABCD"
_HEADER = "The following are multiple choice questions (with answers) about {}.\n\n"
_ANSWERS = {key: letter for n, letter in enumerate(_LETTERS) for key in (str(n), letter)}
_CHOICE_KEYS = [
    [pattern.format(n=n, letter=letter) for n, letter in enumerate("abcd")]
    for pattern in ("{letter}", "choice{n}", "choice_{letter}", "option_{letter}")
]


@dataclasses.dataclass(kw_only=True)
class Mmlu:
    metrics: ClassVar[tuple[str, ...]] = ("acc",)

    data: Any = None
    limit: int | None = None
    shots: int = 0
    chat: bool = False
    subjects: Sequence[str] | None = None

    def __post_init__(self) -> None:
        path = data.locate(self.data, "mmlu", "cais/mmlu", ["all/test-*", "all/dev-*"])
        test, dev = _read(path, "test"), _read(path, "dev") if self.shots else {}
        if not test:
            raise ArgumentError(f"{path} has no mmlu items, such as test/anatomy_test.csv")
        for subject in self.subjects or ():
            if not isinstance(subject, str) or subject not in test:
                raise ArgumentError(f"{subject!r} is not among the subjects: {', '.join(test)}")
        names = sorted(set(self.subjects or test))
        # The subjects take turns, so that a limit leaves a spread of them.
        turns = sorted((index, name) for name in names for index in range(len(test[name])))
        counts = collections.Counter(name for _, name in turns[: self.limit])
        self.items = []
        for subject, count in counts.items():
            shots = dev.get(subject, [])[: self.shots]
            if len(shots) < self.shots:
                raise ArgumentError(
                    f"shots is {self.shots}, but the dev split of {subject} has {len(shots)}"
                )
            header = _HEADER.format(subject.replace("_", " "))
            for index, item in enumerate(test[subject][:count]):
                prompt = few_shot(header, shots, item[0], self.chat)
                self.items.append((f"{subject}/{index}", subject, item, prompt))

    def run(self, lm: LanguageModel) -> list[Sample]:
        choices = [letter if self.chat else f" {letter}" for letter in _LETTERS]
        named = [(f"item {id}", prompt, one) for id, *_, prompt in self.items for one in choices]
        pairs = encode_pairs(lm, named)
        scores = np.reshape(lm.score(*zip(*pairs, strict=True)), (-1, len(choices)))
        samples = []
        for number, (id, subject, item, prompt) in enumerate(self.items):
            output = _LETTERS[scores[number].argmax()]
            sample = make_sample(
                id,
                item=item,
                prompt=prompt,
                output=output,
                target=item[1],
                tokens=sum(map(len, pairs[number * len(choices)])) - 1,
                group=subject,
            )
            samples.append(
                sample | {"logprobs": scores[number].tolist(), "acc": int(output == item[1])}
            )
        return samples


def _read(path: Path, split: str) -> dict[str, list[tuple[str, str]]]:
    """By subject: each item's question, as it is asked, and its letter."""
    parts, subjects = data.find(path, split), collections.defaultdict(list)
    for name in ["all"] if "all" in parts else parts:
        for row in data.read_rows(parts[name], ("question", "a", "b", "c", "d", "answer")):
            named = name not in ("", "all") and "subject" not in row[1]
            subjects[name if named else data.text_field(row, "subject")].append(_item(row))
    return dict(subjects)


def _item(row: data.Row) -> tuple[str, str]:
    place, fields = row[0], {key.lower(): value for key, value in row[1].items()}
    spread = ([fields[k] for k in keys] for keys in _CHOICE_KEYS if fields.keys() >= set(keys))
    choices = fields.get("choices") or next(spread, None)
    if not isinstance(choices, list) or len(choices) != len(_LETTERS) or None in choices:
        raise ArgumentError(f"{place}: it needs four choices; got {choices!r:.60}")
    answer = _ANSWERS.get(str(fields.get("answer")).strip().upper())
    if answer is None:
        raise ArgumentError(
            f"{place}: answer must be A to D, or 0 to 3; got {fields.get('answer')!r:.60}"
        )
    lines = [f"{letter}. {choice}" for letter, choice in zip(_LETTERS, choices, strict=True)]
    question = data.text_field((place, fields), "question").strip()
    return "\n".join([question, *lines, "Answer:"]), answer
