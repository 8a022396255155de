"""Times the first calls that a researcher makes, which mostly wait for the compiler."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from moejax.bench import Row
from moejax.language_model import LanguageModel
from moejax.loading.loader import load_checkpoint, load_random
from moejax.loading.options import LoadOptions
from moejax.probes.intervention import Intervention
from moejax.probes.recording import Record
from moejax.utils import memory
from moejax.utils.arguments import check_positive
from moejax_kernels.errors import ArgumentError
from moejax_models.config import expert_layers
from moejax_models.presets import PRESETS

ROWS = 11  # Loading, the nine calls, and their sum.


def run(
    model: str, options: LoadOptions, prompts: int, long_prompt: int, new_tokens: int
) -> Iterator[Row]:
    """A row for each call, with its seconds at first and when it is repeated after all nine."""
    check_positive(prompts=prompts, long_prompt=long_prompt, new_tokens=new_tokens)
    start = time.perf_counter()
    loaded = (
        load_random(model, 0, 0, options) if model in PRESETS else load_checkpoint(model, options)
    )
    with LanguageModel(loaded) as lm:
        yield _row("load", time.perf_counter() - start, None)
        calls = _calls(lm, prompts, long_prompt, new_tokens)
        first, repeated = (list(map(_seconds, calls.values())) for _ in range(2))
    yield from map(_row, calls, first, repeated)
    yield _row("all nine", sum(first), sum(repeated))


def _calls(
    lm: LanguageModel, prompts: int, long_prompt: int, new_tokens: int
) -> dict[str, Callable[[], Any]]:
    config, rng = lm.model.config, np.random.default_rng(0)
    if not expert_layers(config):
        raise ArgumentError("these calls record and ban experts, and this model has none")

    def prompt(length: int) -> list[int]:
        return rng.integers(config.vocab_size, size=length).tolist()

    def generate(prompt: Any, new: int = new_tokens, **options: Any) -> Callable[[], Any]:
        return lambda: lm.generate(prompt, max_new_tokens=new, ignore_eos=True, **options)

    one, five = prompt(20), [prompt(length) for length in (10, 20, 30, 45, 60)]
    many = [prompt(length) for length in rng.integers(30, 201, size=prompts)]
    contexts, continuations = [ids[:-5] for ids in many], [ids[-5:] for ids in many]
    return {
        "generate": generate(one),
        "five prompts": generate(five),
        "a long prompt": generate(prompt(long_prompt)),
        "record routes": generate(one, record=Record(experts=True)),
        "ban an expert": generate(one, intervention=Intervention(ban_experts=[3])),
        "score many": lambda: lm.score(contexts, continuations),
        "trace many": lambda: lm.trace(many, Record(hidden=[1])),
        "trace another layer": lambda: lm.trace(one, Record(hidden=[0])),
        "one new token": generate(one, 1),
    }


def _seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _row(call: str, first: float, repeated: float | None) -> Row:
    seconds = {"first_s": round(first, 2), "repeated_s": repeated and round(repeated, 2)}
    return {"op": "startup", "call": call, "device": memory.device_name(), **seconds}
