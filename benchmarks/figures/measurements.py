"""The commands behind each table. A measurement returns rows, and times its peer in turn."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.figures.store import ROOT
from benchmarks.peers.ratios import beside

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SHARE_THE_GPU = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # So that PyTorch has room.
# For programs that are not timed, on which XLA need not spend minutes of tuning.
UNTUNED = {"XLA_FLAGS": "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"}


def run(command, **environment):
    """The rows of JSON that Python prints when it is given these arguments."""
    print(f"python {command}", file=sys.stderr)
    arguments = [sys.executable, *command.split()]
    text = subprocess.check_output(arguments, cwd=ROOT, env=os.environ | environment, text=True)
    return [json.loads(line) for line in text.splitlines() if line.startswith("{")]


def bench(flags, **environment):
    return run(f"-m moejax bench {flags} --json", **environment)


def tested(tests, **environment):
    """The rows that some of the tests in tests/gpu report, if they all pass."""
    return run(f"-m pytest -qs -m gpu tests/gpu/{tests}", **environment)


def models():
    others = [
        "--preset gpt-oss-20b --format mxfp4 --batch 1",
        "--preset olmoe-1b-7b --format bfloat16 --batch 64",
        "--preset glm-4.7-flash --format bfloat16 --batch 64 --new-tokens 64",
        "--preset glm-4.7-flash --batch 64",
    ]
    rows = bench("model --batch 1 --batch 8 --batch 64 --accumulate")
    rows += bench("model --preset qwen3.5-35b-a3b")
    for flags in others:
        rows += _decode(bench(f"model {flags} --prompt-tokens 1024"))
    return rows


def probes():
    plain, rows = _decode(bench("model --prompt-tokens 1024")), []
    for flag in ("--record", "--edit layers.24.input", "--values layers.*.moe.router_logits"):
        probed = _decode(bench(f"model --prompt-tokens 1024 {flag}"))
        for row, without in zip(probed, plain, strict=True):
            rows.append(row | {"flag": flag, "added_us": round(row["us"] - without["us"], 1)})
    return rows


def layers():
    """Half of what three layers add to one."""
    rows = []
    for flags in (
        "--preset minimax-m3 --format mxfp8 --context 131072",
        "--preset mistral-large-3",
    ):
        common = f"model {flags} --first-layer 3 --batch 1 --prompt-tokens 1024"
        (one,), (three,) = (_decode(bench(f"{common} --layers {count}")) for count in (1, 3))
        bandwidth = three["bytes"] / three["us"] / three["bandwidth_share"]
        us, size = ((three[key] - one[key]) / 2 for key in ("us", "bytes"))
        kept = {key: one[key] for key in ("preset", "format", "fold_scales", "context", "device")}
        rows.append(kept | {"us": us, "bytes": size, "bandwidth_share": size / us / bandwidth})
    return rows


def profile():
    return bench("model --profile --batch 1 --new-tokens 32")


def short_steps():
    flags = "model --batch 1 --new-tokens 8 --prompt-tokens"
    (short, decode), (longer, _) = (bench(f"{flags} {tokens}") for tokens in (20, 2100))
    return [
        short | {"step": "A short prompt"},
        longer | {"step": "A prompt of 2,100 tokens"},
        decode | {"step": "A token at batch 1, in a call of 8 steps"},
    ]


def shards():
    flags = "--tensor 8 --one-share --batch 1 --batch 32 --new-tokens 64"
    presets = "mistral-large-3", "minimax-m3 --format mxfp8"
    return [row for preset in presets for row in bench(f"model --preset {preset} {flags}")]


def attention():
    rows = beside(bench("attention"), run("benchmarks/peers/attention.py"))
    return rows + bench("attention --shape qwen3-30b --kv-cache fp8")


def latent_decode():
    return beside(bench("mla"), run("benchmarks/peers/attention.py")) + bench("mla --kv-cache fp8")


def sparse_attention():
    rows = beside(bench("msa"), run("benchmarks/peers/bench.py msa"))
    fp8 = bench("msa --kv-cache fp8")
    return [row | {"fp8_cache_us": other["us"]} for row, other in zip(rows, fp8, strict=True)]


def experts():
    return beside(bench("moe"), run("benchmarks/peers/bench.py moe"))


def skewed():
    pairs = zip(bench("moe --routing skewed"), bench("moe"), strict=True)
    return [row | {"ratio": row["us"] / uniform["us"]} for row, uniform in pairs]


def formats():
    (ceilings,) = run("benchmarks/peers/bench.py ceilings")
    m3 = "bfloat16", "fp8-tensor", "fp8-channel", "mxfp8", "mxfp8 --no-fold-scales", "nvfp4"
    cases = [f"minimax-m3 --format {format}" for format in m3]
    cases += [f"gpt-oss-120b --format mxfp4 --activations {kind}" for kind in ("auto", "fp8")]
    cases += ["kimi-k2 --format int4"]
    rows = [row for case in cases for row in bench(f"moe --shape {case}")]
    for row in rows:
        in_fp8 = row["format"].startswith("fp8") or row["fold_scales"]
        reading = row["weight_mb"] / ceilings["copy_gb_s"]
        computing = row["gflop"] / ceilings["fp8_tflop_s" if in_fp8 else "bf16_tflop_s"]
        row["roofline_share"] = 1e3 * max(reading, computing) / row["us"]
        row["ceilings"] = ceilings
    return rows


def untuned():
    flags, rows = "--quantize fp8-block --only experts --tokens 1 --tokens 64 --tokens 8192", []
    with tempfile.TemporaryDirectory() as folder:
        for shape in ("qwen3-235b", "kimi-k2", "mixtral-8x7b"):
            for row in run(f"-m moejax tune {shape} {flags} --output {folder}/table.json --json"):
                rows.append(row | {"shape": shape, "ratio": row["untuned_us"] / row["us"]})
    return rows


def linear():
    rows = bench("linear") + bench("linear --format mxfp8 --no-fold-scales")
    return [row | {"speedup": row["xla_bfloat16_us"] / row["us"]} for row in rows]


def gradients():
    by_embeddings = run("benchmarks/gradients.py layers", **SHARE_THE_GPU)
    return by_embeddings + run("benchmarks/gradients.py lora")


def startup(flags="--quantize fp8-block", **environment):
    """The same calls in two processes, of which the first finds the compilation cache empty."""
    model_cache = os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))
    with tempfile.TemporaryDirectory() as folder:
        environment |= dict.fromkeys(("XDG_CACHE_HOME", "TRITON_CACHE_DIR"), folder)
        environment["HF_HOME"] = model_cache
        cold, warm = (bench(f"startup {flags}", **environment) for _ in range(2))
    return [row | {"second_s": again["first_s"]} for row, again in zip(cold, warm, strict=True)]


def cpu_startup():
    sizes = "--prompts 8 --long-prompt 600 --new-tokens 8"
    return _on_this_processor(startup(f"{GRANITE} {sizes}", JAX_PLATFORMS="cpu"))


def cpu_generation():
    script, dtypes = "benchmarks/cpu_against_transformers.py", ("bfloat16", "float32")
    rows = [row for dtype in dtypes for row in run(f"{script} {dtype}", JAX_PLATFORMS="cpu")]
    return _on_this_processor(rows)


def _decode(rows):
    return [row for row in rows if row["phase"] == "decode"]


def _on_this_processor(rows):
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    device = f"{len(os.sched_getaffinity(0))} cores of {name.replace('(R)', '')}"
    return [row | {"device": device} for row in rows]


ON_GPU = {
    "models": models,
    "probes": probes,
    "layers": layers,
    "profile": profile,
    "short-steps": short_steps,
    "shards": shards,
    "startup": startup,
    "loading": lambda: run("benchmarks/loading.py", **SHARE_THE_GPU),
    "many-prompts": lambda: run("benchmarks/many_prompts.py"),
    "attention": attention,
    "latent-decode": latent_decode,
    "sparse-attention": sparse_attention,
    "token-sparse-attention": lambda: bench("dsa"),
    "delta-net": lambda: bench("delta-net"),
    "experts": experts,
    "skewed": skewed,
    "formats": formats,
    "untuned": untuned,
    "linear": linear,
    "gradients": gradients,
    "speculation": lambda: run("benchmarks/speculation.py"),
    "idle-slots": lambda: tested("test_idle_slots.py"),
    "million-tokens": lambda: tested("test_long_context.py"),
    "granite-layer": lambda: tested("test_granite_layer.py"),
    "logit-errors": lambda: tested("test_logits.py", **UNTUNED),
}
ON_CPU = {"cpu-startup": cpu_startup, "cpu-generation": cpu_generation}
