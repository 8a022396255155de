"""Puts the rows of `moejax bench ... --json` beside those of bench.py or attention.py."""

import argparse
import json
import statistics
from pathlib import Path

CASE = ("op", "shape", "heads", "tokens", "batch", "new", "length")


def case(row):
    return " ".join(str(row[key]) for key in CASE if key in row)


def fastest_peer(row):
    """Its microseconds, and its name."""
    if row["op"] == "moe":
        return min((row["vllm_gemms_us"], "vLLM"), (row["deepgemm_gemms_us"], "DeepGEMM"))
    if row["op"].startswith("msa"):
        return row["vllm_select_us"] + row["vllm_attend_us"], "vLLM"
    if row["op"] == "attention":
        return row["fa3_us"], "FlashAttention-3"
    return row["flashmla_us"], "FlashMLA"


def beside(ours, peers):
    """Each of our rows, with the peers' figures for its case, and with `peer` and `peer_us`."""
    by_case, rows = {case(row): row for row in peers}, []
    for row in ours:
        if (theirs := by_case.get(case(row))) is None:
            raise ValueError(f"the peers were not timed on {case(row)}")
        if row["device"] != theirs["device"]:
            devices = f"{row['device']}, and the peers on {theirs['device']}"
            raise ValueError(f"{case(row)} ran on {devices}")
        us, name = fastest_peer(theirs)
        rows.append(theirs | row | {"peer": name, "peer_us": us})
    return rows


def ratio(row):
    """Our time over the peer's, for a row from `beside`."""
    return row["us"] / row["peer_us"]


def read(path):
    lines = path.read_text(encoding="utf-8-sig").splitlines()
    return [json.loads(line) for line in lines if line.strip()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ours", type=Path)
    parser.add_argument("peers", type=Path)
    ours, peers = map(read, vars(parser.parse_args()).values())
    if not ours:
        parser.error("moejax's file has no rows")
    try:
        rows = beside(ours, peers)
    except ValueError as error:
        parser.error(str(error))
    for row in rows:
        print(f"{case(row):<40} {row['us']:>10.1f} / {row['peer_us']:>10.1f} = {ratio(row):.2f}")
    ratios = list(map(ratio, rows))
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}")


if __name__ == "__main__":
    main()
