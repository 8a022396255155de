"""Draws docs/experts.png from two tables of docs/performance.md. It needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
TOKENS = (1, 16, 64, 512, 8192)


def table(heading: str) -> dict[str, list[list[float]]]:
    """The first table under `heading`: each row's label, and the numbers in its last cells."""
    lines = re.search(rf"{heading}\n.*?\n((?:\|[^\n]*\n)+)", PAGE.read_text(), re.S)[1]
    rows = [line.strip("| ").replace("`", "").split(" | ") for line in lines.splitlines()[2:]]
    return {
        ", ".join(row[: -len(TOKENS)]): [
            list(map(float, re.findall(r"[\d.]+", cell.replace(",", ""))))
            for cell in row[-len(TOKENS) :]
        ]
        for row in rows
    }


def main() -> None:
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 3.8), layout="constrained")
    for shape, cells in table("## The expert layer").items():
        left.plot(TOKENS, [cell[0] / cell[1] for cell in cells], "o-", label=shape)
    left.axhline(1, color="black", linewidth=0.8)
    left.set(
        title="Whole layer over the faster peer's two GEMMs (H100)", ylabel="Time (lower is better)"
    )
    for label, cells in table("### Formats").items():
        right.plot(TOKENS, [cell[1] for cell in cells], "o-", label=label)
    right.set(title="Share of the H200's roofline", ylabel="% (higher is better)", ylim=(0, 110))
    for panel in (left, right):
        panel.set(xscale="log", xlabel="Tokens")
        panel.set_xticks(TOKENS, [f"{n:,}" for n in TOKENS])
        panel.minorticks_off()
        panel.grid(alpha=0.3)
    left.legend(fontsize=8)
    right.legend(fontsize=7, ncols=2, loc="lower left")
    figure.savefig(PAGE.with_name("experts.png"), dpi=110)


if __name__ == "__main__":
    main()
