"""Times gradients of Qwen3-30B-A3B, with seeded weights.

python benchmarks/gradients.py layers   # two layers and the head, against transformers
python benchmarks/gradients.py lora     # a LoRA step on all of it in block FP8, against a prefill

Set XLA_PYTHON_CLIENT_PREALLOCATE=false for the first, so that PyTorch has room. Each prints a line
of JSON, and with --profile one more for each of moejax's kernels.
"""

import argparse
import json
import statistics
import time

import jax
import numpy as np
import optax
from flax import nnx

import moejax
from moejax.bench import profiler
from moejax.utils.memory import device_name

PRESET = "qwen3-30b-a3b"


def milliseconds(function, repeats):
    """The median, after a first call that compiles."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        jax.block_until_ready(function())
        times.append(1e3 * (time.perf_counter() - start))
    return round(statistics.median(times[1:]), 1)


def by_kernel(function):
    with profiler.launches() as launches:
        jax.block_until_ready(function())
    return profiler.by_kernel(launches, steps=1)


def by_embeddings(tokens, layers, repeats, profile):
    import torch
    import transformers

    with moejax.random(PRESET, layers=layers or 2, cache_bytes=2**28) as lm:
        gradient = jax.jit(jax.grad(lambda x, model: model.loss(tokens, embeddings=x)))
        x, config = lm.model.embed(tokens), lm.model.config
        ours = milliseconds(lambda: gradient(x, lm.model), repeats)
        kernels = by_kernel(lambda: gradient(x, lm.model)) if profile else []
    device = "cuda" if torch.cuda.is_available() else "cpu"
    attention, moe = config.layers[0].attention, config.layers[0].feed_forward
    same = transformers.Qwen3MoeConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        num_hidden_layers=len(config.layers),
        num_attention_heads=attention.heads,
        num_key_value_heads=attention.kv_heads,
        head_dim=attention.head_dim,
        num_experts=moe.experts,
        num_experts_per_tok=moe.routing.top_k,
        moe_intermediate_size=moe.width,
    )
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(same, dtype=torch.bfloat16)
        ids = torch.tensor(tokens[None])
    model.requires_grad_(False)
    embeddings = model.get_input_embeddings()(ids).requires_grad_()

    def theirs():
        loss = model(inputs_embeds=embeddings, labels=ids, use_cache=False).loss
        return torch.autograd.grad(loss, embeddings)[0].sum().item()

    peer = f"transformers {transformers.__version__}"
    return {"ms": ours, "beside": peer, "beside_ms": milliseconds(theirs, repeats)}, kernels


def lora_step(tokens, layers, repeats, profile):
    lm = moejax.random(PRESET, layers=layers, quantize="fp8-block", max_context=2 * len(tokens))
    prefill = milliseconds(lambda: lm.generate(tokens.tolist(), max_new_tokens=1).text, repeats)
    lm.add_lora(["attention", "router", "experts"])
    graph, adapters, frozen = nnx.split(lm.model, nnx.LoRAParam, ...)
    optimizer = optax.adam(1e-4)

    @jax.jit
    def step(adapters, state, frozen):
        gradients = jax.grad(lambda own: nnx.merge(graph, own, frozen).loss(tokens))(adapters)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(adapters, updates), state

    state = optimizer.init(adapters)
    taken = milliseconds(lambda: step(adapters, state, frozen), repeats)
    row = {"ms": taken, "beside": "A prefill", "beside_ms": prefill}
    if memory := jax.local_devices()[0].memory_stats():
        row["peak_gib"] = round(memory["peak_bytes_in_use"] / 2**30, 1)
    return row, by_kernel(lambda: step(adapters, state, frozen)) if profile else []


if __name__ == "__main__":
    cases = {"layers": by_embeddings, "lora": lora_step}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--profile", action="store_true")
    args = parser.parse_args()
    tokens = np.random.default_rng(0).integers(100_000, size=args.tokens)
    row, kernels = cases[args.case](tokens, args.layers, args.repeats, args.profile)
    for line in ({"case": args.case, "device": device_name()} | row, *kernels):
        print(json.dumps(line))
