"""Real Granite in float32: `moejax.evaluate` against lm-eval on transformers, item by item.

python benchmarks/against_lm_eval.py DATA OUTPUT

DATA holds gsm8k/{train,test}.jsonl and mmlu/{dev,test}/*.csv, the latter with a header. Each side's
results are kept in OUTPUT, and reused if they are there.
"""

import csv
import functools
import json
import sys
from pathlib import Path
from unittest import mock

import datasets
import lm_eval
import numpy as np

import moejax

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
ITEMS, SUBJECTS = 20, ["management", "medical_genetics"]


def local_dataset(data, path, name, **_):
    """Stands in for the Hub, so that lm-eval runs its own task files."""
    if path == "openai/gsm8k":
        splits = {
            split: list(map(json.loads, (data / f"gsm8k/{split}.jsonl").read_bytes().splitlines()))
            for split in ("train", "test")
        }
    else:
        splits = {}
        for split in ("dev", "test"):
            with (data / f"mmlu/{split}/{name}_{split}.csv").open(newline="") as file:
                rows = list(csv.reader(file))[1:]
            splits[split] = [
                {"question": r[0], "choices": r[1:5], "answer": int(r[5])} for r in rows
            ]
    return datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in splits.items()})


def theirs(data, output, tasks, limit):
    if not output.exists():
        with mock.patch("datasets.load_dataset", lambda **which: local_dataset(data, **which)):
            arguments = f"pretrained={MODEL},dtype=float32"
            run = lm_eval.simple_evaluate("hf", arguments, tasks, device="cpu", limit=limit)
        output.write_text(json.dumps(run["samples"], default=str))
    return json.loads(output.read_text())


@functools.cache
def model():
    return moejax.load(MODEL, dtype="float32", max_context=2048, cache_bytes=2**31)


def ours(data, output, task, **options):
    if not output.exists():
        moejax.evaluate(model(), task, data, **options).save(output)
    return {sample["id"]: sample for sample in moejax.Evaluation.load(output).samples}


def count(what, same):
    print(f"{what}: {sum(same.values())} of {len(same)} equal", *(k for k in same if not same[k]))


def main(data, output):
    output.mkdir(parents=True, exist_ok=True)
    want = theirs(data, output / "lm-eval-gsm8k.json", ["gsm8k"], ITEMS)["gsm8k"]
    got = ours(data, output / "gsm8k", "gsm8k", limit=ITEMS)
    pairs = [(s["doc_id"], s, got[s["doc_id"]]) for s in want]
    count("gsm8k prompts", {id: a["arguments"][0][0] == b["prompt"] for id, a, b in pairs})
    count("gsm8k outputs", {id: a["resps"][0][0] == b["output"] for id, a, b in pairs})
    for name in ("strict-match", "flexible-extract"):
        count(name, {id: a["exact_match"] == b[name] for id, a, b in pairs if a["filter"] == name})

    want = theirs(data, output / "lm-eval-mmlu.json", [f"mmlu_{s}" for s in SUBJECTS], None)
    got = ours(data, output / "mmlu", "mmlu", subjects=SUBJECTS)
    want = {f"{name}/{s['doc_id']}": s for name in SUBJECTS for s in want[f"mmlu_{name}"]}
    count("mmlu prompts", {id: want[id]["arguments"][0][0] == got[id]["prompt"] for id in got})
    scores = {id: np.array([r[0] for r in want[id]["filtered_resps"]]) for id in got}
    count("mmlu choices", {id: "ABCD"[scores[id].argmax()] == got[id]["output"] for id in got})
    gap = max(abs(scores[id] - got[id]["logprobs"]).max() for id in got)
    print(f"mmlu log-probabilities differ by at most {gap:.1e}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
