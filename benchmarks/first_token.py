"""The time from weights on the device to the first token of a prompt of 1,024.

JAX_COMPILATION_CACHE_DIR=FOLDER python benchmarks/first_token.py [--layers N]

Run it twice on a new FOLDER: the first run finds the cache empty, and the second finds it warm.
"""

import argparse
import time

import jax

import moejax

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--preset", default="qwen3-30b-a3b")
parser.add_argument("--layers", type=int)
lm = moejax.random(**vars(parser.parse_args()), quantize="fp8-block", max_context=2048)
jax.block_until_ready(lm.model)

for name, count in (("the first token", 1), ("the decode loop as well", 2)):
    start = time.perf_counter()
    lm.generate(list(range(1024)), max_new_tokens=count)
    print(f"{time.perf_counter() - start:.1f} s for {name}", flush=True)
