"""What the tasks have in common: their interface, a sample, and few-shot prompts."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

from moejax import progress
from moejax.completion import Completion
from moejax.language_model import LanguageModel, encode_to_fit
from moejax.prompts import Prompt
from moejax.text import without_special_tokens

Sample = dict[str, Any]  # A line of samples.jsonl.


class Task(Protocol):
    """A dataclass of a task's options. Making one reads and checks its data, without a model."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    metrics: ClassVar[tuple[str, ...]]

    def run(self, lm: LanguageModel) -> list[Sample]: ...


def make_sample(
    id: str | int, *, item: Any, prompt: Prompt, output: Any, target: Any, tokens: int,
    completion: Completion | None = None, group: str | None = None,
) -> Sample:  # fmt: skip
    """A sample but for its scores.

    `item` is what makes it the same item in another run, whatever the shots or template. `tokens`
    counts those that went through the model.
    """
    sample = {
        "id": id,
        "group": group,
        "prompt": prompt,
        "output": output,
        "target": target,
        "truncated": completion is not None and completion.finish_reason == "length",
        "tokens": tokens,
        "digest": hashlib.sha256(json.dumps(item).encode()).hexdigest()[:16],
    }
    if completion and completion.drafted:
        sample |= {"drafted": completion.drafted, "accepted": completion.accepted}
    return sample


def few_shot(header: str, shots: Sequence[tuple[str, str]], question: str, chat: bool) -> Prompt:
    """A prompt as lm-eval lays it out. In a chat, each shot is a pair of turns."""
    if not chat:
        return header + "".join(f"{asked} {answer}\n\n" for asked, answer in shots) + question
    turns = [("system", header)] if header else []
    for asked, answer in shots:
        turns += [("user", asked), ("assistant", answer)]
    return [{"role": role, "content": text} for role, text in [*turns, ("user", question)]]


def complete(
    lm: LanguageModel, prompts: dict[Any, Prompt], max_new_tokens: int, stop: Sequence[str]
) -> list[tuple[Completion, int]]:
    """Each item's greedy completion, and the number of tokens that went through the model."""
    with progress.each("Tokenizing", prompts.items(), "prompt") as each:
        encoded = [encode_to_fit(lm, prompt, f"item {id}", max_new_tokens) for id, prompt in each]
    done = lm.generate(encoded, max_new_tokens=max_new_tokens, stop=stop)
    texts = without_special_tokens(lm.tokenizer, (completion.text for completion in done))
    return [
        (dataclasses.replace(completion, text=text), len(ids) + len(completion.token_ids) - 1)
        for completion, text, ids in zip(done, texts, encoded, strict=True)
    ]
