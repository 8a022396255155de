"""The README's figures: every comparison with a peer on a GPU, and one whole model."""

from benchmarks.figures import store
from benchmarks.figures.markdown import device, table
from benchmarks.peers.ratios import ratio


def comparisons():
    """What is compared, with which peer, and the rows of its cases."""
    sparse = store.read("sparse-attention")
    attention = [row for row in store.read("attention") if "peer_us" in row]
    gradient = [
        row | {"us": 1e3 * row["ms"], "peer_us": 1e3 * row["beside_ms"]}
        for row in store.read("gradients")
        if row["case"] == "layers"
    ]
    for phase in ("prefill", "decode"):
        cases = [row for row in sparse if row["op"] == f"msa-{phase}"]
        yield f"MiniMax-M3's sparse attention, {phase}", "vLLM", cases
    peer = "The faster of vLLM and DeepGEMM, on the two GEMMs alone"
    yield "The whole expert layer, in block FP8", peer, store.read("experts")
    for what, is_latent in (("Dense attention", False), ("Latent attention, prefill", True)):
        cases = [row for row in attention if (row["shape"] == "deepseek-v3") == is_latent]
        yield what, "FlashAttention-3", cases
    cases = [row for row in store.read("latent-decode") if "peer_us" in row]
    yield "Latent attention, decode", "FlashMLA", cases
    yield "A gradient through two Qwen3-30B-A3B layers", "transformers", gradient


def summary():
    rows = [
        {
            "what": what,
            "peer": peer,
            "ratios": sorted(map(ratio, cases)),
            "device": device(cases[0]),
        }
        for what, peer, cases in comparisons()
    ]

    def spread(row):
        return " to ".join(dict.fromkeys(f"{row['ratios'][end]:.2f}" for end in (0, -1)))

    def lost(row):
        return f"{sum(one > 1 for one in row['ratios'])} of {len(row['ratios'])}"

    columns = {
        "Work": lambda row: row["what"],
        "Peer": lambda row: row["peer"],
        "moejax's time over the peer's": spread,
        "Cases lost": lost,
    }
    qwen = [row for row in store.read("models") if row["preset"] == "qwen3-30b-a3b"]
    speed = {(row["phase"], row["batch"]): f"{row['tokens_per_s']:,.0f}" for row in qwen}
    (first,) = (row for row in store.read("startup") if row["call"] == "generate")
    cards = " and an ".join(sorted(set(map(device, [*rows, *qwen, first]))))
    return (
        f"On an {cards}, with seeded weights at real sizes:\n\n{table(rows, columns)}\n\n"
        f"All of Qwen3-30B-A3B in block FP8 decodes {speed['decode', 1]} tokens/s at batch 1 and "
        f"{speed['decode', 64]} at batch 64, and prefills {speed['prefill', 1]} tokens/s. "
        f"Its first call takes {first['first_s']:.0f} seconds, and {first['second_s']:.0f} in a "
        "later process."
    )
