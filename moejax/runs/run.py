"""Generates for every prompt of a file that its output does not have yet."""

import collections
import dataclasses
import datetime
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from moejax.engine.request import GenerationRequest
from moejax.loading.loader import LoadedModel, load_checkpoint
from moejax.loading.options import LoadOptions
from moejax.runs import record
from moejax.runs.prompt_file import Defaults, Item, read_items
from moejax.runs.results import Results, open_results, output_columns, result_fields
from moejax.utils import progress, tables
from moejax.utils.progress import say
from moejax_checkpoints import identity
from moejax_checkpoints.opening import open_checkpoint
from moejax_kernels.errors import ArgumentError

_FAILED: Mapping[str, Any] = {"text": None, "token_ids": [], "finish_reason": "error"}


def run_file(
    model: str, options: LoadOptions, source: Path, target: Path, defaults: Defaults
) -> None:
    """Starts or resumes a run. The model is loaded only if there is work left."""
    items = read_items(source, defaults)
    if extras := {name: None for item in items for name in output_columns(item.extras)}:
        say(f"These columns are copied to the output: {', '.join(map(ascii, extras)):.1000}")
    run, total = record.describe_run(options, defaults, items), sum(i.samples for i in items)
    checkpoint = open_checkpoint(model, options.revision, options.layers)
    commit, trusted = checkpoint.files.commit, options.trust_remote_code
    with open_results(target, items) as results:
        earlier: record.RunRecord = {}
        if results.is_started():
            earlier = record.read_record(results.path)
            if options.fold_scales is None and earlier.get("fold_scales") is False:
                options = dataclasses.replace(options, fold_scales=False)
                run = record.describe_run(options, defaults, items)
                if "mxfp8" in (*checkpoint.formats, options.quantize):
                    say("This run was begun in exact MXFP8, so its scales are not folded.")
            record.check_same_run(earlier, run, results.path)
            results.read_earlier()
        elif tables.format_of(target) in ("csv", "parquet"):
            raise ArgumentError(f"the output is JSONL, so name it .jsonl and not {target.name}")
        elif record.record_path(results.path).exists():
            record.read_record(results.path)  # Only a run's own record is ever replaced.
        with identity.unchanged(checkpoint, trusted):
            if earlier:
                record.check_same_model(earlier, checkpoint, trusted, results.path)
                say(f"Resuming: {len(results):,} of {total:,} results are there already.")
            if len(results) == total:
                return results.start(earlier)
            # The Hub's branch may move on meanwhile, so the commit is named.
            lm = load_checkpoint(model, dataclasses.replace(options, revision=commit))
            current = record.complete_record(earlier, run, checkpoint, trusted)
        if earlier.get("version") == 1:
            say(
                "This run was begun by an earlier release, which tokenized and decoded some text "
                "differently; start it again if all its results must come from one release."
            )
        results.start(current)
        date = datetime.date.fromisoformat(current["date"])
        _generate(lm, items, date, results, total - len(results))
        results.rewrite()


def _generate(
    lm: LoadedModel, items: Sequence[Item], date: datetime.date, results: Results, count: int
) -> None:
    """Adds the `count` results that are missing. Chat templates see `date` as today."""
    start, prompt_tokens, tokens = time.perf_counter(), 0, 0
    failures, drafts = collections.Counter[str](), collections.Counter[str]()

    def requests() -> Iterator[GenerationRequest]:
        for index, item in enumerate(items):
            missing = (n for n in range(item.samples) if (index, n) not in results)
            chat, ids = dataclasses.replace(item.chat_options, date=date), list[int]()
            room = item.settings.max_new_tokens
            for sample in missing:
                try:
                    ids = ids or lm.encoder.encode(item.prompt, "the prompt", room, chat)
                    request = lm.generation_request(ids, item.settings, index, sample)
                except ArgumentError as error:
                    for failed in (sample, *missing):  # The item's other samples would fail alike.
                        results.add((index, failed), {**_FAILED, "error": str(error)})
                        failures[f"{item.place}: {error}"] += 1
                        bar.update()
                else:
                    yield request

    def write(request: GenerationRequest) -> None:
        done = request.completion()
        if done.drafted:
            drafts.update(drafted=done.drafted, accepted=done.accepted)
        results.add((request.index, request.sample), result_fields(done))
        bar.update()

    def show(_: object, prefilled: int, generated: int) -> None:
        nonlocal prompt_tokens, tokens
        prompt_tokens, tokens = prompt_tokens + prefilled, tokens + generated
        speed = f"{tokens / (time.perf_counter() - start):,.1f} tokens/s"
        counts = f"{prompt_tokens:,} tokens prefilled, {tokens:,} generated, {speed}"
        bar.set_postfix_str(counts, refresh=False)
        bar.update(0)

    with progress.bar("Generating", count, "result") as bar:
        lm.engine.run(requests(), count, on_step=show, on_finish=write)
    seconds = time.perf_counter() - start
    say(f"Wrote {count:,} results: {tokens:,} tokens in {seconds:,.1f} s, compiling included.")
    if drafts:
        say(f"The draft's acceptance rate was {drafts['accepted'] / drafts['drafted']:.1%}.")
    if failures:
        first = next(iter(failures))
        say(f"{failures.total():,} of them are errors; the first is for the input's {first}")
