"""`moejax generate --input --output`."""

import fcntl
import gc
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time

import jax
import pytest
from typer.testing import CliRunner

from moejax.cli import app
from moejax.engine.scheduler import Scheduler
from moejax.runs import results
from tests.support import tiny
from tests.support.errors import refused

GRANITE = tiny.FIXTURES / "granite"
LINES = [
    {"id": "a", "prompt": "Hi \u00e9\u2028", "max_new_tokens": 12},
    {"messages": [{"role": "user", "content": "Hi"}], "samples": 3, "answer": 4},
    {"token_ids": [1, 2, 3], "temperature": 0, "stop": None},
    {"id": "long", "prompt": "x" * 3000},
    {"prompt": "Hi", "max_new_tokens": 2, "seed": 9},
]
JSONL = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in LINES)
FLAGS = ("--dtype", "float32", "--temperature", 3, "--max-new-tokens", 6, "--max-batch", 2)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the command on `content`, and returns the output's bytes."""

    def load(model, **options):
        run.loads += 1
        return tiny.load(max_batch=2)

    def run(content=JSONL, *flags, name="in.jsonl", model=GRANITE):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        args = ["generate", model, "--input", tmp_path / name, "--output", run.out, *FLAGS, *flags]
        result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
        assert (result.exit_code, result.stdout) == (0, "")
        run.said = result.stderr
        return run.out.read_bytes()

    run.out, run.loads = tmp_path / "out.jsonl", 0
    monkeypatch.setattr("moejax.runs.run.load", load)
    return run


def parse(output):
    return list(map(json.loads, output.decode().splitlines()))


def test_each_line_is_what_generate_gives_and_a_long_prompt_fails_alone(run):
    rows, lm = parse(run()), tiny.load(max_batch=2)
    keys = [("a", 0), (1, 0), (1, 1), (1, 2), (2, 0), ("long", 0), (4, 0)]
    assert [(row["id"], row["sample"]) for row in rows] == keys
    want = [
        lm.generate(LINES[0]["prompt"], temperature=3, max_new_tokens=12),
        lm.generate([[1], LINES[1]["messages"]], temperature=3, max_new_tokens=6)[1],
        lm.generate([1, 2, 3], max_new_tokens=6),
    ]
    for row, one in zip((rows[0], rows[1], rows[4]), want, strict=True):
        assert list(row.values())[2:] == [one.text, one.token_ids, one.finish_reason]
    assert len({tuple(row["token_ids"]) for row in rows[1:4]}) == 3
    assert (rows[5]["finish_reason"], "too long" in rows[5]["error"]) == ("error", True)
    assert "ignored: 'answer'" in run.said
    assert "1 of them are errors; the first is for the input's line 4" in run.said


@pytest.mark.parametrize(
    "content",
    [
        JSONL.replace("\n", "\r\n \r\n").encode("utf-8-sig"),
        JSONL.encode("utf-16"),
        JSONL.encode("utf-16-be"),
        "\n" + json.dumps(LINES, indent=2),
    ],
    ids=["bom-crlf-blank", "utf-16", "utf-16-without-bom", "array"],
)
def test_files_as_people_save_them(run, content):
    clean = run()
    assert run(content) == clean  # It is the same input, so it resumes.
    run.out.unlink()
    assert run(content) == clean


def test_plain_text(run):
    want = run("".join(json.dumps({"prompt": p}) + "\n" for p in ("[Hi ", " {you}")), "--chat")
    run.out.unlink()
    assert run("\ufeff[Hi \r\n\r\n {you}", "--chat", name="in.TXT") == want


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"Hello", "not JSON"),
        (b'"Hello"', "it must be an object"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'{"text": "a"}', "it needs one of prompt"),
        (b'{"prompt": "a", "token_ids": [1]}', "it needs one of prompt"),
        (b'{"prompt": ""}', "prompt is empty"),
        (b'{"prompt": ["a"]}', "prompt must be a string"),
        (b'{"token_ids": [1.5]}', "token_ids has 1.5"),
        (b'{"messages": ["a"]}', "message 0 of messages needs a role"),
        (b'{"prompt": "a", "id": 0}', "the id 0 is also that of line 1"),
        (b'{"prompt": "a", "id": [1]}', "id must be"),
        (b'{"prompt": "a", "top_p": 2}', "top_p must be"),
        (b'{"prompt": "a", "ignore_eos": "no"}', "ignore_eos must be"),
        (b'{"prompt": "a", "samples": 0}', "samples must be"),
        (b'{"prompt": "a", "max_tokens": 5}', "'max_tokens' is not a key; .* 'max_new_tokens'"),
    ],
)
def test_a_bad_line_is_named_before_anything_else_happens(run, line, message):
    with refused(f"in.jsonl, line 3: {message}"):
        run(b'{"prompt": "a"}\n\n' + line, model="./nowhere")
    assert [path.name for path in run.out.parent.iterdir()] == ["in.jsonl"]


@pytest.mark.parametrize("seed", range(4))
def test_a_run_cut_off_at_any_byte_resumes_to_the_same_file(run, monkeypatch, seed):
    whole, add, rng = run(), results.Results.add, random.Random(seed)
    run.out.unlink()

    def killed(self, key, fields):
        add(self, key, fields)
        if (size := self.path.stat().st_size) > start + 150:
            self.path.write_bytes(self.path.read_bytes()[: size - rng.choice([0, 1, 30])])
            raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(results.Results, "add", killed)
        for _ in range(2):
            start = run.out.stat().st_size if run.out.exists() else 0
            with pytest.raises(MemoryError):
                run()
    assert run() == whole
    assert "Resuming" in run.said


@pytest.mark.slow
@pytest.mark.heavy
def test_a_killed_process_resumes_to_the_same_file(tmp_path):
    lines = ({"prompt": f"Story {n % 50}: " * 15, "max_new_tokens": 5 + n % 40} for n in range(300))
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))

    def start(name):
        args = ["generate", GRANITE, "--input", tmp_path / "in.jsonl", "--output", tmp_path / name]
        env = os.environ | {
            "XDG_CACHE_HOME": str(tmp_path),
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        return subprocess.Popen(
            [sys.executable, "-m", "moejax", *map(str, (*args, *FLAGS))], env=env
        )

    assert start("whole").wait() == 0
    whole, cut = (tmp_path / "whole").read_bytes(), tmp_path / "cut"
    for size in sorted(random.Random(0).sample(range(len(whole) // 2), 3)):
        process = start("cut")
        while process.poll() is None and (not cut.exists() or cut.stat().st_size <= size):
            time.sleep(0.005)
        process.kill()
        assert process.wait() == -signal.SIGKILL
        assert cut.stat().st_size < len(whole)
    assert start("cut").wait() == 0
    assert cut.read_bytes() == whole


def test_another_model_input_or_setting_is_refused(run, tmp_path):
    content, other = '{"prompt": "a"}\n', tiny.copy("granite", tmp_path)
    before = run(content)
    assert (run(content, "--max-batch", 1, model=other), run.loads) == (before, 1)
    tiny.edit_tensors(other / "model.safetensors", lambda t: t["model.norm.weight"].fill(2))
    for args, options, message in [
        ([content], {"model": other}, "another model"),
        ([content * 2], {}, "another input"),
        ([content, "--seed", 1], {}, "--seed 0, not 1"),
        ([content, "--quantize", "mxfp4"], {}, '--quantize null, not "mxfp4"'),
    ]:
        with refused(f"was begun with {message}"):
            run(*args, **options)
    assert run.out.read_bytes() == before


def test_files_that_are_not_this_runs_are_left_alone(run):
    run.out.write_text("notes")
    with refused("exists, with no out.jsonl.run.json"):
        run()
    assert run.out.read_text() == "notes"
    run.out.unlink()
    run.out.write_bytes(edited := run() + b"notes\n")
    with refused("line 8: this run did not write that"):
        run()
    with run.out.with_name("out.jsonl.run.json").open() as record, refused("another run"):
        fcntl.flock(record, fcntl.LOCK_EX)
        run()
    assert run.out.read_bytes() == edited


def test_a_version_1_run_resumes(run, tmp_path):
    """The fixture lacks its last lines. Never change it."""
    want = run()
    shutil.copytree(tiny.FIXTURES / "run-v1", tmp_path, dirs_exist_ok=True)
    assert run() == want
    assert "Resuming: 3 of 7" in run.said


@pytest.mark.slow
@pytest.mark.heavy
def test_ten_times_the_prompts_need_no_more_device_memory_or_host_time_each(run, monkeypatch):
    """The host's time is this thread's, and the helper's that reads ahead. XLA has others."""
    held, add, helped, draw = [], results.Results.add, [], Scheduler.draw

    def timed(*args):
        start = time.thread_time()
        drawn = draw(*args)
        if threading.current_thread() is not threading.main_thread():
            helped.append(time.thread_time() - start)
        return drawn

    def measured(self, key, fields):
        if key[0] % 50 == 0:
            held.append(sum(array.nbytes for array in jax.live_arrays()))
        add(self, key, fields)

    def measure(count):
        run.out.unlink(missing_ok=True)
        held.clear()
        helped.clear()
        gc.collect()
        start = time.thread_time()
        output = run("".join(f"Prompt {n:05}\n" for n in range(count)), name="in.txt")
        assert output.count(b"\n") == count
        assert helped
        return max(held), (time.thread_time() - start + sum(helped)) / count

    monkeypatch.setattr(results.Results, "add", measured)
    monkeypatch.setattr(Scheduler, "draw", timed)
    _, few, many = measure(10), measure(400), measure(4000)
    for count, (memory, seconds) in ((400, few), (4000, many)):
        print(f"{count} prompts: {memory:,} bytes on the device, {seconds * 1e3:.2f} ms each")
    assert many[0] <= few[0]
    assert many[1] < 1.5 * few[1]
