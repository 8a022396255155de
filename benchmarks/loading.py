"""Times loading a published checkpoint from the page cache, against safetensors with PyTorch.

python benchmarks/loading.py [--layers N] [FOLDER]

Without a FOLDER, it first exports N layers of Qwen3-30B-A3B in block FP8, with seeded weights.
Another process does that, so that the first load starts each library's use of the GPU.
Set XLA_PYTHON_CLIENT_PREALLOCATE=false, so that PyTorch has room.
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import safetensors.torch
import torch

import moejax
from moejax.utils.memory import device_name

QWEN = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
}


def export(folder, layers):
    with moejax.random(QWEN, layers=layers, quantize="fp8-block") as lm:
        lm.save(folder, format="huggingface")


def with_moejax(folder):
    start = time.perf_counter()
    with moejax.load(folder):
        return time.perf_counter() - start


def with_safetensors(folder):
    """On a CPU it only maps the files, so the tensors are copied too."""
    start, on_gpu, tensors = time.perf_counter(), torch.cuda.is_available(), []
    for path in folder.glob("*.safetensors"):
        loaded = safetensors.torch.load_file(path, device="cuda" if on_gpu else "cpu").values()
        tensors += loaded if on_gpu else [tensor.clone() for tensor in loaded]
    if on_gpu:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def compare(folder):
    size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    rounds = [(with_moejax(folder), with_safetensors(folder)) for _ in range(4)]
    for name, some in (("at first", rounds[:1]), ("later", rounds[1:])):
        ours, theirs = map(statistics.median, zip(*some, strict=True))
        row = {"load": name, "gb": round(size / 1e9, 1), "device": device_name()}
        print(json.dumps(row | {"seconds": round(ours, 2), "peer_seconds": round(theirs, 2)}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--layers", type=int, default=16)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        if args.folder is None:
            args.folder = Path(temporary, "qwen")
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                pool.submit(export, args.folder, args.layers).result()
        compare(args.folder)
