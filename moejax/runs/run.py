"""Generates for every prompt of a file that its output does not have yet."""

import collections
import hashlib
import json
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from moejax import progress
from moejax.engine.request import Request, Settings
from moejax.language_model import LanguageModel, encode_to_fit, engine_of, make_request
from moejax.loading import load
from moejax.runs.prompt_file import Item, read_items
from moejax.runs.results import Results, open_results
from moejax_checkpoints.identity import identify
from moejax_kernels.errors import ArgumentError

# Of `load`'s arguments, those that change what is computed, and not only the order of its sums.
_DECISIVE = ("dtype", "quantize", "exclude", "fold_scales", "activations", "kv_cache", "top_blocks")
# Records hold a digest of these, in this order; a new setting may join only where it is in use.
_DIGESTED = (
    "max_new_tokens", "temperature", "top_k", "top_p", "seed", "stop", "stop_token_ids",
    "ignore_eos",
)  # fmt: skip
_FAILED: Mapping[str, Any] = {"text": None, "token_ids": [], "finish_reason": "error"}


def run_file(
    model: str,
    options: Mapping[str, Any],
    source: Path,
    target: Path,
    *,
    settings: Settings,
    samples: int,
    chat: bool,
) -> None:
    """Runs or resumes. `options` are `load`'s, which is called only if there is work left."""
    items, ignored = read_items(source, settings, samples, chat)
    if ignored:
        _say(f"These keys are ignored: {', '.join(map(ascii, sorted(ignored)))}")
    keys = [(item.id, sample) for item in items for sample in range(item.samples)]
    run: dict[str, Any] = {"model": identify(model, options["revision"])}
    run |= {name: options[name] for name in _DECISIVE} | vars(settings)
    record = {**run, "samples": samples, "chat": chat, "input": _digest(items)}
    with open_results(target, keys, record) as results:
        if earlier := len(results.done):
            _say(f"Resuming: {earlier:,} of {len(keys):,} results are there already.")
        results.tidy()
        if earlier < len(keys):
            _generate(load(model, **options), items, results, len(keys) - earlier)
            results.tidy()


def _generate(lm: LanguageModel, items: Sequence[Item], results: Results, count: int) -> None:
    start, tokens, failures = time.perf_counter(), 0, []
    guesses = collections.Counter[str]()

    def requests() -> Iterator[Request]:
        for index, item in enumerate(items):
            ids, room = list[int](), item.settings.max_new_tokens
            for sample in range(item.samples):
                if (item.id, sample) in results.done:
                    continue
                try:
                    ids = ids or encode_to_fit(lm, item.prompt, "the prompt", room)
                    request = make_request(lm, ids, item.settings, index, sample)
                except ArgumentError as error:
                    results.add((item.id, sample), {**_FAILED, "error": str(error)})
                    failures.append(item.place)
                    bar.update()
                else:
                    yield request

    def write(request: Request) -> None:
        done = request.completion()
        fields: dict[str, Any] = {
            "text": done.text,
            "token_ids": done.token_ids,
            "finish_reason": done.finish_reason,
        }
        if done.drafted:
            fields["acceptance_rate"] = done.acceptance_rate
            guesses.update(drafted=done.drafted, accepted=done.accepted)
        results.add((items[request.index].id, request.sample), fields)
        bar.update()

    def show(_: object, drawn: int) -> None:
        nonlocal tokens
        tokens += drawn
        bar.set_postfix_str(
            f"{tokens / (time.perf_counter() - start):,.1f} tokens/s", refresh=False
        )
        bar.update(0)

    with progress.bar("Generating", count, "result") as bar:
        engine_of(lm).run(requests(), count, on_step=show, on_finish=write)
    seconds = time.perf_counter() - start
    _say(f"Wrote {count:,} results: {tokens:,} tokens in {seconds:,.1f} s, compiling included.")
    if guesses:
        _say(f"The draft's acceptance rate was {guesses['accepted'] / guesses['drafted']:.1%}.")
    if failures:
        _say(f"{len(failures):,} of them are errors; the first is for the input's {failures[0]}.")


def _digest(items: Sequence[Item]) -> str:
    """Of what the items mean, so that the file may be saved again in another encoding or layout."""
    digest = hashlib.sha256()
    for item in items:
        settings = [getattr(item.settings, name) for name in _DIGESTED]
        digest.update(
            json.dumps([item.id, item.prompt, item.samples, settings], sort_keys=True).encode()
        )
    return digest.hexdigest()


def _say(line: str) -> None:
    print(line, file=sys.stderr)
