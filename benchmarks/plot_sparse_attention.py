"""Draws docs/sparse-attention.png from the table on that page. It needs matplotlib."""

from pathlib import Path

import matplotlib.pyplot as plt

PAGE = Path(__file__).parents[1] / "docs" / "sparse-attention.md"
LINES = {"moejax": "tab:blue", "vLLM": "tab:orange", "cuDNN, dense": "tab:gray"}


def main() -> None:
    rows = [
        [cell.strip().replace(",", "") for cell in line.split("|")[1:]]
        for line in PAGE.read_text().splitlines()
        if line.startswith(("| Prefill", "| Decode"))
    ]
    cases = list(dict.fromkeys((phase, batch) for phase, batch, *_ in rows))
    figure, panels = plt.subplots(1, len(cases), figsize=(10, 3.2), layout="constrained")
    for panel, (phase, batch) in zip(panels, cases, strict=True):
        mine = [row[2:] for row in rows if row[:2] == [phase, batch]]
        tokens = [int(row[0]) for row in mine]
        for column, (label, colour) in enumerate(LINES.items(), 1):
            if mine[0][column]:
                times = [float(row[column]) for row in mine]
                panel.plot(tokens, times, "o-", color=colour, label=label)
        panel.set_xscale("log", base=2)
        panel.set_xticks(tokens, [f"{n // 1024}K" for n in tokens])
        panel.set(**{"yscale": "log"} if phase == "Prefill" else {"ylim": (0, None)})
        panel.set(title=f"{phase}, batch {batch}", xlabel="Tokens of context")
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("Microseconds on an H100")
    panels[0].legend()
    figure.savefig(PAGE.with_suffix(".png"), dpi=110)


if __name__ == "__main__":
    main()
