"""Times FlashAttention-3 and FlashMLA on the cases of `moejax bench attention` and `bench mla`.

Usage, on the GPU, after `fetch`: python attention.py
Each row has the error of the last query's output against plain PyTorch, so that a wrong call shows.
"""

import functools
import itertools
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
from bench import normal, report, time_us

SHAPES = {"qwen3-30b": (32, 4, 128), "gpt-oss": (64, 8, 64)}  # Heads, KV heads and their size.
STEPS = (1, 8192, 8192), (8, 1024, 1024), (1, 8192, 32768), (1, 1, 32768), (64, 1, 8192)
LATENT, ROPE, LENGTH = 512, 64, 8192
LATENT_SCALE = 192**-0.5


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def paged(batch, length, page_size, *shape):
    """Random pages [pages, page size, *shape], and a shuffled table of them [batch, pages each]."""
    pages = batch * length // page_size
    return normal(pages, page_size, *shape), torch.randperm(pages).cuda().int().view(batch, -1)


def error(got, q, keys, values, scale):
    """For one query: got and q [heads, D], keys and values [tokens, KV heads, D]."""
    grouped = q.float().unflatten(0, (keys.shape[1], -1))
    weights = torch.einsum("ghd,tgd->ght", grouped * scale, keys.float()).softmax(-1)
    want = torch.einsum("ght,tgd->ghd", weights, values.float()).flatten(0, 1)
    return round(float((got - want).norm() / want.norm()), 4)


def flash_attention(q, keys, values, batch, length, table=None):
    """A causal call over pages, or without `table` over one contiguous sequence."""
    starts = integers(list(range(0, len(q) + 1, len(q) // batch)))
    key_starts, lengths = (starts, None) if table is None else (None, integers([length] * batch))
    arguments = [q, keys, values, *[None] * 4, starts, key_starts, None, None, lengths]
    arguments += [len(q) // batch, length, table]
    arguments += [*[None] * 8, q.shape[2] ** -0.5, True, -1, -1, 0.0, True]
    arguments += [None, 0, None, 0, None, 1, 0, None]  # It picks its own splits and packing.
    return functools.partial(torch.ops._vllm_fa3_C.fwd, *arguments)


def dense(shape, batch, new, length):
    (heads, kv_heads, width), calls = SHAPES[shape], []
    q = normal(batch * new, heads, width)
    for _ in range(16 if batch * new == 1 else 2):
        keys, table = paged(batch, length, 128, kv_heads, width)
        values = torch.randn_like(keys)
        calls.append(flash_attention(q, keys, values, batch, length, table))
    last = (pages[table[-1]].flatten(0, 1) for pages in (keys, values))
    case = {"op": "attention", "shape": shape, "batch": batch, "new": new, "length": length}
    report(
        **case, fa3_us=time_us(calls), error=error(calls[-1]()[0][-1], q[-1], *last, width**-0.5)
    )


def latent_prefill():
    """The peer is given its keys and values already expanded."""
    q, keys, values = (normal(LENGTH, 128, width) for width in (192, 192, 128))
    call = flash_attention(q, keys, values, 1, LENGTH)
    case = {"op": "attention", "shape": "deepseek-v3", "batch": 1, "new": LENGTH, "length": LENGTH}
    off = error(call()[0][-1], q[-1], keys, values, LATENT_SCALE)
    report(**case, fa3_us=time_us([call]), error=off)


def latent_decode(heads, batch):
    q, decode = normal(batch, 1, heads, LATENT + ROPE), torch.ops._flashmla_C.dense_decode_fwd
    lengths, calls = integers([LENGTH] * batch), []
    for _ in range(16 if batch == 1 else 2):
        cache, table = paged(batch, LENGTH, 64, 1, LATENT + ROPE)
        call = functools.partial(decode, q, cache, LATENT, lengths, table, LATENT_SCALE, False)
        out, _, *schedule = call(None, None, None)  # The first call plans, and is not timed.
        calls.append(functools.partial(call, *schedule, None))
    rows = cache[table[-1]].flatten(0, 1)
    off = error(out[-1, 0], q[-1, 0], rows, rows[..., :LATENT], LATENT_SCALE)
    case = {"op": "mla-decode", "heads": heads, "batch": batch, "length": LENGTH}
    report(**case, flashmla_us=time_us(calls), error=off)


if __name__ == "__main__":
    packed = Path(__file__).with_name("attention.tar.gz")
    if not packed.exists():
        sys.exit(f"run {packed.with_name('fetch')} first")
    with tempfile.TemporaryDirectory() as scratch:
        with tarfile.open(packed) as archive:
            archive.extractall(scratch, filter="data")
        for library in Path(scratch).glob("*.so"):
            torch.ops.load_library(library)
        for shape, step in itertools.product(SHAPES, STEPS):
            dense(shape, *step)
        latent_prefill()
        for heads, batch in itertools.product((16, 128), (1, 64)):
            latent_decode(heads, batch)
