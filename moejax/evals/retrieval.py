"""Finding one fact in a long, generated text, by the text's length and the fact's depth."""

import dataclasses
import itertools
import numbers
import random
import re
from collections.abc import Callable, Sequence
from typing import ClassVar

from moejax import progress
from moejax.evals.task import Sample, complete, make_sample
from moejax.language_model import LanguageModel, engine_of
from moejax.prompts import Prompt
from moejax_kernels.errors import ArgumentError, check_integer

_WHO = ("baker", "sailor", "teacher", "farmer", "painter", "doctor", "miller", "tailor")
_DID = ("walked past", "looked at", "wrote about", "waited near", "returned to", "dreamed of")
_KIND = ("old", "quiet", "narrow", "bright", "distant", "empty", "green", "crowded")
_PLACE = ("bridge", "harbour", "garden", "market", "tower", "library", "station", "orchard")
_DECOYS = 3  # Other places' codes, so that it is not enough to find the only number.


@dataclasses.dataclass(kw_only=True)
class Retrieval:
    metrics: ClassVar[tuple[str, ...]] = ("acc",)

    limit: int | None = None
    chat: bool = False
    max_new_tokens: int = 32
    seed: int = 1234
    lengths: Sequence[int] | None = None
    depths: Sequence[float] = (0, 0.25, 0.5, 0.75, 1)
    repeats: int = 4

    def __post_init__(self) -> None:
        check_integer("repeats", self.repeats, 1)
        for length in self.lengths or ():
            check_integer("each of lengths", length, 1)
        for depth in self.depths:
            if not isinstance(depth, numbers.Real) or not 0 <= float(depth) <= 1:
                raise ArgumentError(f"each of depths must be from 0 to 1; got {depth!r}")

    def run(self, lm: LanguageModel) -> list[Sample]:
        most = engine_of(lm).limits.max_context
        shorter = [4**n for n in range(5, most.bit_length()) if 4**n < most]
        lengths = self.lengths or [*shorter, most]
        check_integer("each of lengths, which must fit max_context,", max(lengths), 1, most)
        cells = {
            f"{length}/{float(depth):g}/{repeat}": (length, float(depth))
            for repeat, length, depth in itertools.product(
                range(self.repeats), lengths, self.depths
            )
        }
        prompts, codes = {}, {}
        cells = dict(itertools.islice(cells.items(), self.limit))
        with progress.each("Writing prompts", cells.items(), "prompt") as each:
            for id, (length, depth) in each:
                write, codes[id] = _story(f"{self.seed} {id}", depth)
                prompts[id] = self._longest(lm, write, length)
        # A raw completion would go on after the code, and count as cut off.
        results = complete(lm, prompts, self.max_new_tokens, () if self.chat else (".", "\n"))
        samples = []
        for (id, (length, depth)), (done, tokens) in zip(cells.items(), results, strict=True):
            sample = make_sample(
                id,
                item=[id, codes[id]],
                prompt=prompts[id],
                output=done.text,
                target=codes[id],
                tokens=tokens,
                completion=done,
                group=f"length {length}, depth {depth:g}",
            )
            found = re.findall(r"\d{5,}", (done.text or "").replace(",", ""))
            right = int(found[:1] == [codes[id]])
            samples.append(sample | {"length": length, "depth": depth, "acc": right})
        return samples

    def _longest(self, lm: LanguageModel, write: Callable[[int, bool], str], length: int) -> Prompt:
        """The story with about as many sentences as fit in `length` tokens with the answer."""

        def prompt(count: int) -> Prompt:
            text = write(count, self.chat)
            return [{"role": "user", "content": text}] if self.chat else text

        room, least = length - self.max_new_tokens, len(lm.encode(prompt(0)))
        if least > room:
            raise ArgumentError(
                f"a length of {length:,} is too short: the facts, the question and the answer "
                f"take {least + self.max_new_tokens:,} tokens"
            )
        count = room // 8 + 1  # Too many, since a sentence has at least eight tokens.
        while (size := len(lm.encode(prompt(count)))) > room:
            count = count * (room - least) // (size - least)
        return prompt(count)


def _story(seed: str, depth: float) -> tuple[Callable[[int, bool], str], str]:
    """A function from a number of filler sentences, and whether to ask, to a text; and its code."""
    draw = random.Random(seed)
    places = draw.sample([f"{kind} {place}" for kind in _KIND for place in _PLACE], 1 + _DECOYS)
    codes = draw.sample(range(10**5, 10**6), len(places))
    depths = [depth, *(draw.random() for _ in range(_DECOYS))]

    def write(count: int, chat: bool) -> str:
        filler = random.Random(f"{seed} filler")
        sentences = [
            (
                n + 0.5,
                "The {} {} the {} {}.".format(*map(filler.choice, (_WHO, _DID, _KIND, _PLACE))),
            )
            for n in range(count)
        ]
        for place, code, at in zip(places, codes, depths, strict=True):
            sentences.append((at * count, f"The code of the {place} is {code}."))
        text = " ".join(sentence for _, sentence in sorted(sentences))
        question = f"{text}\n\nQuestion: What is the code of the {places[0]}?"
        return question if chat else f"{question}\nAnswer: The code of the {places[0]} is"

    return write, str(codes[0])
