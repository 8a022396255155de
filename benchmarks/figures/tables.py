"""Each table of the docs, as a function of the rows of its measurement."""

import statistics
from collections import defaultdict

from benchmarks.figures.markdown import device, number, percent, pivot, relative, table
from benchmarks.peers.ratios import ratio
from moejax_models.presets import PRESETS

# The estimates for a mesh assume these links.
COLLECTIVE_US, LINK_BYTES_PER_US = 15, 360e3
SLOWEST_KERNELS = 12


def weights(row):
    if row["format"] == "mxfp8":
        return "folded `mxfp8`" if row["fold_scales"] else "exact `mxfp8`"
    return f"`{row['format']}`"


def step(row):
    prompt = f"Prefill of {row['context']:,} tokens"
    return {
        "prefill": prompt,
        "accumulate": f"{prompt}, with `--accumulate`",
        "decode": f"Decode at batch {row['batch']}",
    }[row["phase"]]


def code(key):
    return lambda row: f"`{row[key]}`"


def count(key):
    return lambda row: f"{row.get(key, 1):,.0f}"


def figure(key):
    return lambda row: number(row.get(key))


def over_peer(row):
    return " / ".join(number(row[key]) for key in ("us", "peer_us") if key in row)


MODEL = {"Preset": code("preset"), "Weights": weights}
TIME = {"Microseconds": figure("us")}
BANDWIDTH = {"Of copy bandwidth": lambda row: percent(row.get("bandwidth_share"))}
PHASE = {"Phase": lambda row: row["op"].split("-")[-1].title(), "Batch": count("batch")}


def models(rows):
    """Prefill is bound by arithmetic, so its share of the bandwidth would say nothing."""
    rows = [row if row["phase"] == "decode" else row | {"bandwidth_share": None} for row in rows]
    columns = MODEL | {"Step": step} | TIME | {"Tokens/s": count("tokens_per_s")} | BANDWIDTH
    copies = defaultdict(list)
    for row in rows:
        if row["bandwidth_share"]:
            copies[device(row)].append(row["bytes"] / row["us"] / row["bandwidth_share"] / 1e3)
    rates = " and ".join(
        f"{round(statistics.median(own), -1):,.0f} GB/s on the {card}"
        for card, own in copies.items()
    )
    return f"{table(rows, columns)}\n\nA copy moves about {rates}."


def probes(rows):
    def cell(row):
        added = row["added_us"]
        return f"{added:,.0f} ({added / (row['us'] - added):.1%})"

    added = pivot(rows, {"Flag": code("flag")}, lambda row: f"Batch {row['batch']}", cell)
    widest = max((row for row in rows if "expert_spread" in row), key=lambda row: row["batch"])
    return (
        f"{added}\n\nAt batch {widest['batch']}, the seeded routes reach "
        f"{widest['expert_spread']:.2f} times as many experts as uniform ones would."
    )


def layers(rows):
    megabytes = {"MB": lambda row: number(row["bytes"] / 1e6)}
    return table(rows, MODEL | {"Context": count("context")} | TIME | megabytes | BANDWIDTH)


def profile(rows):
    layer_count, shown = len(PRESETS["qwen3-30b-a3b"].layers), []
    for phase in ("decode", "prefill"):
        *kernels, idle = (row for row in rows if row["phase"] == phase)
        shown += [*kernels[:SLOWEST_KERNELS], idle]
    columns = {
        "Phase": lambda row: row["phase"].title(),
        "Kernel": lambda row: f"`{row['kernel'][:48]}`",
        "Grid": lambda row: row["grid"],
        "Launches per layer": lambda row: f"{row['launches'] / layer_count:.2f}",
        "Microseconds per layer": lambda row: number(row["us"] / layer_count),
        "Share": lambda row: percent(row["share"]),
    }
    return table(shown, columns)


def short_steps(rows):
    milliseconds = {"Milliseconds": lambda row: number(row["us"] / 1e3)}
    return table(rows, {"Step": lambda row: row["step"]} | milliseconds)


def shards(rows):
    def tokens(row):
        return row["context"] if row["phase"] == "prefill" else row["batch"]

    def links_us(row):
        config = PRESETS[row["preset"]]
        all_reduce = 1.75 * 2 * tokens(row) * config.hidden_size
        all_gather = 7 / 8 * 4 * row["batch"] * config.vocab_size
        sizes = [all_reduce] * (2 * len(config.layers) + 1) + [all_gather]
        return sum(COLLECTIVE_US + size / LINK_BYTES_PER_US for size in sizes)

    def tokens_per_second(row):
        rate = 1e6 * tokens(row) / (row["us"] + links_us(row))
        return f"{float(f'{rate:.3g}'):,.0f}"

    columns = {
        "Step": step,
        "One shard, ms": lambda row: number(row["us"] / 1e3),
        "Links, ms": lambda row: number(links_us(row) / 1e3),
        "Tokens/s on eight GPUs": tokens_per_second,
    }
    return table(rows, MODEL | columns)


def startup(rows):
    columns = {
        "Call": lambda row: row["call"].capitalize(),
        "Empty cache": figure("first_s"),
        "In a second process": figure("second_s"),
        "Repeated": figure("repeated_s"),
    }
    return table(rows, columns)


def loading(rows):
    columns = {
        "Load": lambda row: row["load"].capitalize(),
        "GB": figure("gb"),
        "moejax, s": figure("seconds"),
        "safetensors, s": figure("peer_seconds"),
    }
    return table(rows, columns)


def many_prompts(rows):
    columns = {
        "Prompts": count("prompts"),
        "Their tokens": count("prompt_tokens"),
        "New tokens": count("new_tokens"),
        "Seconds": figure("seconds"),
    }
    return table(rows, columns)


def attention(rows):
    def case(row):
        batch, new, length = row["batch"], row["new"], row["length"]
        if new == 1:
            return f"Decode of {batch} at {length:,}"
        prompts = f"{batch} x {new:,}" if batch > 1 else f"{new:,}"
        return f"Prefill of {prompts}" + (f" after {length - new:,}" if length > new else "")

    def heads(row):
        return f"`{row['shape']}`" + (", FP8 cache" if row["kv_cache"] == "fp8" else "")

    return pivot(rows, {"Step": case}, heads, over_peer)


def latent_decode(rows):
    case = {"Cache": lambda row: "FP8" if row["kv_cache"] == "fp8" else "bfloat16"}
    case |= {"Heads": count("heads"), "Batch": count("batch")}
    peer = {"FlashMLA": figure("peer_us")}
    return table(rows, case | TIME | peer | BANDWIDTH | {"TFLOP/s": figure("tflop_s")})


def sparse_attention(rows):
    columns = {
        "Tokens": count("length"),
        "moejax": figure("us"),
        "vLLM": figure("peer_us"),
        "cuDNN, dense": figure("cudnn_dense_us"),
        "moejax's selection alone": figure("select_us"),
        "moejax, `--kv-cache fp8`": figure("fp8_cache_us"),
    }
    return table(rows, PHASE | columns)


def idle_slots(rows):
    columns = {
        "Attention": lambda row: row["attention"].title(),
        "New tokens": count("tokens"),
        "Alone": figure("us"),
        "Beside 127 idle slots": figure("idle_us"),
    }
    return table(rows, columns)


def million_tokens(rows):
    columns = {
        "Seconds": figure("seconds"),
        "Scratch, GB": lambda row: f"{row['scratch_bytes'] / 1e9:.2f}",
        "Scratch at 250,000 tokens, GB": lambda row: f"{row['quarter_scratch_bytes'] / 1e9:.2f}",
    }
    return table(rows, columns)


def token_sparse_attention(rows):
    columns = {
        "Tokens": count("length"),
        "Sparse": figure("us"),
        "Its selection alone": figure("select_us"),
        "Dense": figure("dense_us"),
        "TFLOP/s on the chosen tokens": figure("attend_tflop_s"),
    }
    return table(rows, PHASE | columns)


def delta_net(rows):
    return table(rows, PHASE | {"New tokens": count("new")} | TIME | BANDWIDTH)


def experts(rows):
    def cell(row):
        return over_peer(row) + "*" * (row["peer"] == "DeepGEMM")

    mean, worst = statistics.geometric_mean(map(ratio, rows)), max(rows, key=ratio)
    return (
        f"{pivot(rows, {'Shape': code('shape')}, count('tokens'), cell)}\n\n"
        f"The geometric mean of the ratios is {mean:.2f}. The worst is {ratio(worst):.2f}, "
        f"for `{worst['shape']}` at {worst['tokens']:,} token{'s' * (worst['tokens'] > 1)}."
    )


def ratios(rows):
    return pivot(rows, {"Shape": code("shape")}, count("tokens"), lambda r: f"{r['ratio']:.2f}")


def formats(rows):
    def cell(row):
        return f"{number(row['us'])} ({percent(row['roofline_share'])})"

    labels = {"Shape": code("shape"), "Weights": weights, "Activations": code("activations")}
    ceilings = rows[0]["ceilings"]
    return (
        f"{pivot(rows, labels, count('tokens'), cell)}\n\n"
        f"The card's copy moved {ceilings['copy_gb_s']:,.0f} GB/s, and its cuBLAS reached "
        f"{ceilings['bf16_tflop_s']:,.0f} TFLOP/s in bfloat16 and "
        f"{ceilings['fp8_tflop_s']:,.0f} in FP8."
    )


def linear(rows):
    def cell(row):
        return f"{number(row['us'])} ({row['speedup']:.2f})"

    return pivot(rows, {"Weights": weights}, count("tokens"), cell)


def gradients(rows):
    columns = {
        "`CASE`": code("case"),
        "moejax, ms": figure("ms"),
        "Beside, ms": lambda row: f"{row['beside']}: {number(row['beside_ms'])}",
        "Peak memory, GiB": lambda row: f"{row['peak_gib']:.0f}" if "peak_gib" in row else "",
    }
    return table(rows, columns)


def speculation(rows):
    def heading(row):
        return f"{row['tokens']} token" + "s" * (row["tokens"] > 1)

    drafted = max(row["tokens"] for row in rows) - 1
    one, round_ = ({r["part"]: r["us"] for r in rows if r["tokens"] == n} for n in (1, drafted + 1))
    plain, verifying = (
        3 * us["dense layer"] + 57 * us["sparse layer"] + us["head"] for us in (one, round_)
    )
    drafting = round_["draft step"] + (drafted - 1) * one["draft step"] + drafted * one["head"]
    cost = (verifying + drafting) / plain
    return (
        f"{pivot(rows, {'Part': lambda row: row['part'].capitalize()}, heading, count('us'))}\n\n"
        f"As an **estimate** for 60 layers on one such device, a plain step takes "
        f"{plain / 1e3:.1f} ms. A round of {drafted} draft tokens takes {verifying / 1e3:.1f} ms "
        f"to verify and {drafting / 1e3:.1f} ms to propose, so it must give {cost:.2f} tokens: "
        f"speculation pays from an **acceptance rate of {(cost - 1) / drafted:.0%}**."
    )


def granite_layer(rows):
    """Each figure is the worst backend's, on the most tokens."""
    tokens = max(row["tokens"] for row in rows)
    mean, worst, fp8 = (
        max(row[key] for row in rows if row["tokens"] == tokens) for key in ("mean", "worst", "fp8")
    )
    return (
        f"Real Granite's layer 12 in FP8, on {tokens} tokens of its real input, is "
        f"{relative(mean)} from the reference for the average token and {relative(worst)} for the "
        f"worst. FP8 itself costs {relative(fp8)}."
    )


def logit_errors(rows):
    columns = {
        "Preset": code("preset"),
        "Layers": lambda row: f"{row['first_layer']} to {row['first_layer'] + 3}",
        "Weights": lambda row: f"`{row['quantize'] or 'bfloat16'}`",
        "`activations`": code("activations"),
        "Prefill": lambda row: relative(row["prefill"]),
        "Decode": lambda row: relative(row["decode"]),
    }
    return table(rows, columns)


def cpu_generation(rows):
    def cell(row):
        return f"{number(row['tokens_per_s'])} / {number(row['peer_tokens_per_s'])}"

    return pivot(rows, {"`DTYPE`": code("dtype")}, lambda row: row["step"].capitalize(), cell)


TABLES = {
    "models": models,
    "probes": probes,
    "layers": layers,
    "profile": profile,
    "short-steps": short_steps,
    "shards": shards,
    "startup": startup,
    "loading": loading,
    "many-prompts": many_prompts,
    "attention": attention,
    "latent-decode": latent_decode,
    "sparse-attention": sparse_attention,
    "token-sparse-attention": token_sparse_attention,
    "delta-net": delta_net,
    "experts": experts,
    "skewed": ratios,
    "formats": formats,
    "untuned": ratios,
    "linear": linear,
    "gradients": gradients,
    "speculation": speculation,
    "idle-slots": idle_slots,
    "million-tokens": million_tokens,
    "granite-layer": granite_layer,
    "logit-errors": logit_errors,
    "cpu-startup": startup,
    "cpu-generation": cpu_generation,
}
