"""Grade-school maths, with the prompts and the two filters of lm-eval's task version 3."""

import dataclasses
import decimal
import random
import re
from pathlib import Path
from typing import Any, ClassVar

from moejax.evals import data
from moejax.evals.task import Sample, complete, few_shot, make_sample
from moejax.language_model import LanguageModel
from moejax_kernels.errors import ArgumentError

_STOP = ("Question:", "</s>", "<|im_end|>")
_STRICT = re.compile(r"#### (\-?[0-9\.\,]+)")
_FLEXIBLE = re.compile(r"-?[$0-9.,]{2,}|-?[0-9]+")
_IGNORED = (",", r"\$", "(?s).*#### ", r"\.$")
# A dash after a word, digit or bracket is no sign; a comma belongs only before three digits.
_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?\$?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)", re.ASCII
)


@dataclasses.dataclass(kw_only=True)
class Gsm8k:
    metrics: ClassVar[tuple[str, ...]] = ("strict-match", "flexible-extract", "numeric-match")

    data: Any = None
    limit: int | None = None
    shots: int = 5
    chat: bool = False
    max_new_tokens: int = 256
    seed: int = 1234

    def __post_init__(self) -> None:
        path = data.locate(self.data, "gsm8k", "openai/gsm8k", ["main/*.parquet"])
        self.items = _read(path, "test")[: self.limit]
        train = _read(path, "train") if self.shots else []
        if len(train) < self.shots:
            raise ArgumentError(f"shots is {self.shots}, but the train split has {len(train)}")
        draw = random.Random(self.seed)
        self.prompts = [
            few_shot("", draw.sample(train, self.shots), question, self.chat)
            for question, _ in self.items
        ]

    def run(self, lm: LanguageModel) -> list[Sample]:
        samples = []
        results = complete(lm, dict(enumerate(self.prompts)), self.max_new_tokens, _STOP)
        for index, (done, tokens) in enumerate(results):
            answer = self.items[index][1]
            sample = make_sample(
                index,
                item=self.items[index],
                prompt=self.prompts[index],
                output=done.text,
                target=answer.rpartition("#### ")[2],
                tokens=tokens,
                completion=done,
            )
            samples.append(sample | grade(done.text or "", answer))
        return samples


def grade(output: str, answer: str) -> dict[str, int]:
    """Each metric's score for an output, against the data set's whole answer."""
    strict, flexible, gold = _STRICT.findall(output), _FLEXIBLE.findall(output), _bare(answer)
    number = final_number(output)
    return {
        "strict-match": int(bool(strict) and _bare(strict[0]) == gold),
        "flexible-extract": int(bool(flexible) and _bare(flexible[-1]) == gold),
        "numeric-match": int(number is not None and number == final_number(answer)),
    }


def final_number(text: str) -> decimal.Decimal | None:
    """The first number after "####" if there is one, or else the last."""
    found = _NUMBER.findall(text.partition("####")[2])[:1] or _NUMBER.findall(text)[-1:]
    return decimal.Decimal(re.sub("[$,]", "", found[0])) if found else None


def _bare(text: str) -> str:
    for pattern in _IGNORED:
        text = re.sub(pattern, "", text)
    return text.lower()


def _read(path: Path, split: str) -> list[tuple[str, str]]:
    """Each item's question, as it is asked, and its answer."""
    parts = [files for name, files in data.find(path, split).items() if name != "socratic"]
    if len(parts) != 1:
        found = " and ".join(str(files[0]) for files in parts) or "none"
        advice = "; or use no shots" if split == "train" else ""
        raise ArgumentError(
            f"gsm8k needs one {split} split, such as {split}.jsonl, and {path} has {found}{advice}"
        )
    items = [
        (f"Question: {data.text_field(row, 'question')}\nAnswer:", data.text_field(row, "answer"))
        for row in data.read_rows(parts[0], ("question", "answer"))
    ]
    if not items:
        raise ArgumentError(f"{parts[0][0]} has no items")
    return items
