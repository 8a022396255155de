"""A run the size of gsm8k: 1,319 prompts of 700 to 1,300 tokens, with outputs of 20 to 256.

python benchmarks/many_prompts.py [--max-batch N] [--cache-bytes N]

The prompts are random, so they share no prefix. Every program is compiled before the clock starts.
"""

import argparse
import json
import time

import jax
import numpy as np

import moejax
from moejax.engine.request import GenerationRequest
from moejax.engine.runner.params import SamplingParams
from moejax.utils.memory import device_name

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--preset", default="qwen3-30b-a3b")
parser.add_argument("--layers", type=int)
parser.add_argument("--prompts", type=int, default=1319)
parser.add_argument("--max-batch", type=int)
parser.add_argument("--cache-bytes", type=int)
options = vars(parser.parse_args())
count = options.pop("prompts")
lm = moejax.random(**options, quantize="fp8-block", max_context=1300 + 256)
engine, rng = lm.loaded.engine, np.random.default_rng(0)


def prompt(length: int) -> list[int]:
    return rng.integers(lm.model.config.vocab_size, size=length).tolist()


def request(ids: list[int], new_tokens: int, index: int = 0) -> GenerationRequest:
    return GenerationRequest(ids, params=SamplingParams(max_new_tokens=new_tokens), index=index)


requests = [
    request(prompt(rng.integers(700, 1301)), int(rng.integers(20, 257)), n) for n in range(count)
]
width, chunk = min(count, engine.runner.limits.max_batch), engine.runner.min_chunk
while chunk <= engine.runner.max_chunk:  # Each size of prefill, and the decode loop.
    length = min(max(chunk // width, 1), 1300)
    # As an iterator they get the whole cache, as the run does. The small one has other programs.
    engine.run((request(prompt(length), 2) for _ in range(width)), width, lambda *_: None)
    chunk *= 2


def refuse_to_compile(event: str, seconds: float, **details: str) -> None:
    if event.endswith("jaxpr_to_mlir_module_duration"):
        raise RuntimeError(f"the warm-up missed {details['fun_name']}, which would now be timed")


jax.monitoring.register_event_duration_secs_listener(refuse_to_compile)
start = time.perf_counter()
engine.run_all(requests)
seconds = time.perf_counter() - start
read, made = (sum(len(getattr(r, part)) for r in requests) for part in ("prompt", "token_ids"))
row = {"prompts": count, "prompt_tokens": read, "new_tokens": made, "device": device_name()}
print(json.dumps(row | {"seconds": round(seconds, 1)}))
