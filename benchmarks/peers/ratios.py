"""Puts the rows of `moejax bench ... --json` beside those of bench.py or attention.py."""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

CASE = ("op", "shape", "heads", "tokens", "batch", "new", "length")


def read(path: Path) -> dict[str, dict[str, Any]]:
    """The rows of a file by their case's name."""
    lines = path.read_text(encoding="utf-8-sig").splitlines()
    rows = [json.loads(line) for line in lines if line.strip()]
    return {" ".join(str(row[key]) for key in CASE if key in row): row for row in rows}


def peer_us(row: dict[str, Any]) -> float:
    if row["op"] == "moe":
        return min(row["vllm_gemms_us"], row["deepgemm_gemms_us"])
    if row["op"].startswith("msa"):
        return row["vllm_select_us"] + row["vllm_attend_us"]
    return row["fa3_us" if row["op"] == "attention" else "flashmla_us"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ours", type=Path)
    parser.add_argument("peers", type=Path)
    ours, peers = map(read, vars(parser.parse_args()).values())
    if not ours:
        parser.error("moejax's file has no rows")
    ratios = {}
    for name, row in ours.items():
        if name not in peers:
            parser.error(f"the peers were not timed on {name}")
        if row["device"] != peers[name]["device"]:
            parser.error(f"{name} ran on {row['device']}, and the peers on {peers[name]['device']}")
        ratios[name] = row["us"] / peer_us(peers[name])
    for name, ratio in ratios.items():
        print(f"{name:<40} {ours[name]['us']:>10.1f} / {peer_us(peers[name]):>10.1f} = {ratio:.2f}")
    mean = statistics.geometric_mean(ratios.values())
    print(f"geometric mean {mean:.2f}, worst {max(ratios.values()):.2f}")


if __name__ == "__main__":
    main()
