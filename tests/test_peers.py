import json
import subprocess
import sys
from pathlib import Path

RATIOS = Path(__file__).parents[1] / "benchmarks" / "peers" / "ratios.py"
CASES = [{"op": "moe", "shape": "a", "tokens": 1}, {"op": "msa-decode", "batch": 1, "length": 9}]
PEERS = [{"vllm_gemms_us": 9, "deepgemm_gemms_us": 2}, {"vllm_select_us": 3, "vllm_attend_us": 5}]
CASES += [{"op": "attention", "new": 1, "length": 9}, {"op": "mla-decode", "heads": 2, "length": 9}]
PEERS += [{"fa3_us": 8}, {"flashmla_us": 2}]


def ratios(tmp_path, peers_device):
    files = {"ours": ([{"us": 16}] * 4, "H200"), "peers": (PEERS, peers_device)}
    for name, (times, device) in files.items():
        rows = [case | time | {"device": device} for case, time in zip(CASES, times, strict=True)]
        (tmp_path / name).write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)), "utf-8")
    command = [sys.executable, RATIOS, *files]
    return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)


def test_ratios_are_over_the_faster_peer_on_the_same_card(tmp_path):
    assert ratios(tmp_path, "H200").stdout.endswith("geometric mean 4.00, worst 8.00\n")
    assert "ran on H200, and the peers on H100" in ratios(tmp_path, "H100").stderr
