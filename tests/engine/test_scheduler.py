"""The scheduler, against a cache that records which tokens each of its places was computed from."""

import functools
import random

import numpy as np
import pytest

from moejax.engine.request import GenerationRequest
from moejax.engine.runner.params import SamplingParams
from moejax.engine.scheduler import Scheduler
from moejax_models.cache import PAGE_SIZE
from tests.support import tiny
from tests.support.compiles import prefilled_chunks


def some_requests(rng, count):
    stems = [[rng.randrange(3) for _ in range(500)] for _ in range(3)]
    for index in range(count):
        prompt = rng.choice(stems)[: rng.choice([1, 128, 129, 256, rng.randrange(1, 500)])]
        prompt += [rng.randrange(3) for _ in range(rng.choice([0, 0, 5]))]
        yield GenerationRequest(
            prompt, params=SamplingParams(max_new_tokens=rng.randrange(1, 260)), index=index
        )


def places(running, end):
    """The first tokens' places in the cache, with a hash of the tokens up to each."""
    history = None
    for at, token in enumerate((running.request.prompt + running.request.token_ids)[:end]):
        history = hash((history, token))
        yield (running.pages[at // PAGE_SIZE], at % PAGE_SIZE), history


@pytest.mark.parametrize("seed", range(12))
def test_no_page_leaks_and_none_is_written_while_another_sequence_holds_it(seed):
    rng, cache, finished, admissions = random.Random(seed), {}, [], set()
    pages, horizon = rng.choice([6, 7, 9]), rng.choice([16, 64])
    scheduler = Scheduler(some_requests(rng, 25), 4, pages, horizon)

    def step(spans):
        """Writes all, and then reads all, as a layer does."""
        seen = {running: list(places(running, end)) for running, (_, end) in spans.items()}
        for running, (start, _) in spans.items():
            others = {p for s in scheduler.slots if s and s is not running for p in s.pages}
            for place, history in seen[running][start:]:
                assert place[0] not in others or start < len(running.segments[0])
                cache[place] = history
        assert all(cache.get(place) == history for one in seen.values() for place, history in one)

    while scheduler.schedule():
        running = list(filter(None, scheduler.slots))
        admissions.update(running)
        held = {page for s in running for page in s.pages}
        assert len(held) + scheduler._pool.num_free == pages
        while chunk := scheduler.next_spans(rng.choice([50, 300, 2000])):
            new = {s: chunk[s.slot] for s in running if chunk[s.slot].tokens}
            step({s: (span.position, span.position + len(span.tokens)) for s, span in new.items()})
            for s, span in new.items():
                if span.ends_prompt:
                    s.request.add(rng.randrange(3), 0.0)
        spans = {}
        for s in running:
            start = len(s.request.prompt) + len(s.request.token_ids) - 1
            for _ in range(horizon):
                if not s.request.finish_reason:
                    s.request.add(rng.randrange(3), 0.0)
            spans[s] = start, len(s.request.prompt) + len(s.request.token_ids) - 1
        step({s: span for s, span in spans.items() if span[0] < span[1]})
        finished += scheduler.retire()
    assert sorted(request.index for request in finished) == list(range(25))
    assert scheduler._pool.num_free == pages
    assert len(admissions) > 25  # Some were preempted.


@pytest.mark.parametrize(("lookahead", "shared"), [(0, [0, 128, 128]), (1, [0, 128, 0])])
def test_a_draft_shares_a_page_only_if_the_token_after_it_agrees_too(lookahead, shared):
    prompts = ([0] * 128 + ending for ending in ([1, 1], [1, 2], [2, 1]))
    requests = [
        GenerationRequest(prompt, params=SamplingParams(max_new_tokens=1)) for prompt in prompts
    ]
    scheduler = Scheduler(requests, 3, 9, 1, lookahead)
    scheduler.schedule()
    assert [running.position for running in scheduler.slots] == shared


@pytest.mark.slow
def test_shared_prefixes_and_preemption_change_no_result(monkeypatch):
    """In MiniMax-M3, whose index keys must travel with their pages. The cache has five."""
    lm = tiny.load("m3", cache_bytes=5 * tiny.load("m3").loaded.engine.runner.limits.page_bytes)
    monkeypatch.setattr(lm.loaded.engine.runner, "long_decode", 16)
    rng = np.random.default_rng(0)
    stem = rng.integers(90, size=256).tolist()
    first, second = (stem + rng.integers(90, size=n).tolist() for n in (110, 111))
    generate = functools.partial(lm.generate, max_new_tokens=40, temperature=3.0, ignore_eos=True)
    want = [generate([first, [1]])[0], generate([[1], second])[1]]

    counts = prefilled_chunks(monkeypatch, lm)
    for got, alone in zip(generate([first, second]), want, strict=True):
        assert got.token_ids == alone.token_ids
        np.testing.assert_allclose(got.logprobs, alone.logprobs, atol=2e-4)
    assert counts == [256 + 110 + 111, 111 + 17]  # The stem once; and the second after preemption.
