"""Draws the docs' two plots from the stored rows."""

from matplotlib.figure import Figure

from benchmarks.figures import store
from benchmarks.figures.markdown import device
from benchmarks.figures.tables import weights
from benchmarks.peers.ratios import ratio

SPARSE_LINES = {
    "us": ("moejax", "tab:blue"),
    "peer_us": ("vLLM", "tab:orange"),
    "cudnn_dense_us": ("cuDNN, dense", "tab:gray"),
}


def grouped(rows, key):
    groups = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups.items()


def experts():
    def kind(row):
        inputs = ", FP8 inputs" * (row["activations"] == "fp8")
        return f"{row['shape']}, {weights(row)}{inputs}".replace("`", "")

    layers, formats = store.read("experts"), store.read("formats")
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    for shape, rows in grouped(layers, lambda row: row["shape"]):
        left.plot([row["tokens"] for row in rows], list(map(ratio, rows)), "o-", label=shape)
    left.axhline(1, color="black", linewidth=0.8)
    left.set_title(f"Whole layer over the faster peer's two GEMMs ({device(layers[0])})")
    left.set_ylabel("Ratio of times (lower is better)")
    left.legend(fontsize=8, loc="lower center")
    for label, rows in grouped(formats, kind):
        shares = [100 * row["roofline_share"] for row in rows]
        right.plot([row["tokens"] for row in rows], shares, "o-", label=label)
    right.set_title(f"Share of the roofline ({device(formats[0])})")
    right.set(ylabel="% (higher is better)", ylim=(0, 110))
    right.legend(fontsize=7, ncols=2, loc="lower left")
    tokens = sorted({row["tokens"] for row in layers})
    for panel in (left, right):
        panel.set(xscale="log", xlabel="Tokens")
        panel.set_xticks(tokens, [f"{count:,}" for count in tokens])
        panel.minorticks_off()
        panel.grid(alpha=0.3)
    return figure


def sparse_attention():
    every = store.read("sparse-attention")
    cases = grouped(every, lambda row: (row["op"].removeprefix("msa-"), row.get("batch", 1)))
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    panels = figure.subplots(1, len(cases))
    for panel, ((phase, batch), rows) in zip(panels, cases, strict=True):
        tokens = [row["length"] for row in rows]
        for key, (label, colour) in SPARSE_LINES.items():
            if key in rows[0]:
                panel.plot(tokens, [row[key] for row in rows], "o-", color=colour, label=label)
        panel.set_xscale("log", base=2)
        panel.set_xticks(tokens, [f"{count // 1024}K" for count in tokens])
        top = 1.1 * panel.dataLim.ymax
        panel.set(**{"yscale": "log"} if phase == "prefill" else {"ylim": (0, top)})
        panel.set(title=f"{phase.title()}, batch {batch}", xlabel="Tokens of context")
        panel.grid(alpha=0.3)
    panels[0].set_ylabel(f"Microseconds on an {device(every[0])}")
    panels[0].legend()
    return figure


def write():
    experts().savefig(store.ROOT / "docs/experts.png", dpi=110)
    sparse_attention().savefig(store.ROOT / "docs/sparse-attention.png", dpi=110)
