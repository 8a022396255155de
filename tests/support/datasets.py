"""Made-up items in the layouts of gsm8k and MMLU."""

import csv
import json

TRAIN = [
    {"question": f"{n} + {n}?", "answer": f"It is <<{n}+{n}>>.\n#### {2 * n}"} for n in range(9)
]
TEST = [{"question": f"{n} x 1,000?", "answer": f"So.\n#### {n},000"} for n in range(1, 5)]
SUBJECTS = ("anatomy", "world_religions")


def questions(subject, split):
    return [
        {
            "question": f' Is "{subject}", caf\u00e9,\nin {split} {n}? ',
            "choices": ["None", "1.0", "a, b", f"{n}"],
            "answer": n % 4,
            "subject": subject,
        }
        for n in range(5)
    ]


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_csv(path, rows, header):
    """With a header and answers 0 to 3; or as the authors' own, with neither."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        out = csv.writer(file, lineterminator="\n")
        if header:
            out.writerow(["question", "choice0", "choice1", "choice2", "choice3", "answer"])
        for row in rows:
            answer = row["answer"] if header else "ABCD"[row["answer"]]
            out.writerow([row["question"], *row["choices"], answer])


def write_all(folder, header=True):
    write_jsonl(folder / "gsm8k/train.jsonl", TRAIN)
    write_jsonl(folder / "gsm8k/test.jsonl", TEST)
    for subject in SUBJECTS:
        for split in ("dev", "test"):
            path = folder / f"mmlu/{split}/{subject}_{split}.csv"
            write_csv(path, questions(subject, split), header)
    return folder
