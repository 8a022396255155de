"""What each format costs real Granite, against bfloat16 on the same items.

python benchmarks/accuracy.py DATA OUTPUT

DATA holds gsm8k/ and mmlu/. Each run is kept in OUTPUT, and reused if it is there.
"""

import csv
import functools
import sys
from pathlib import Path

import moejax

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
FORMATS = ["bfloat16", "fp8-block", "fp8-tensor", "mxfp8", "mxfp4", "nvfp4"]


def write_prose(data, path):
    """The first questions of MMLU's professional_law, which are short stories."""
    with (data / "mmlu/test/professional_law_test.csv").open(newline="", encoding="utf-8") as file:
        questions = [row[0] for row in csv.reader(file) if row[0] != "question"]
    path.write_text("\n\n".join(questions[:100]), encoding="utf-8")
    return path


@functools.lru_cache(1)
def model(format):
    model.cache_clear()  # Frees the last one first.
    quantize = None if format == "bfloat16" else format
    return moejax.load(MODEL, fold_scales=False, quantize=quantize, max_context=2048)


def main(data, output):
    output.mkdir(parents=True, exist_ok=True)
    text = write_prose(data, output / "prose.txt")
    runs = {
        "perplexity": (FORMATS, {"data": text, "window": 513, "limit": 16}),
        "mmlu": (FORMATS, {"data": data, "limit": 2 * 57}),
        "gsm8k": (FORMATS[:2], {"data": data, "limit": 50}),
    }
    for format in FORMATS:
        for task, (formats, options) in runs.items():
            folder = output / f"{task}-{format}"
            if format in formats and not folder.exists():
                moejax.evaluate(model(format), task, **options).save(folder)
    for task, (formats, _) in runs.items():
        for format in formats[1:]:
            print(
                moejax.compare(output / f"{task}-{formats[0]}", output / f"{task}-{format}"), "\n"
            )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
