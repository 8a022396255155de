"""`moejax generate --input --output`."""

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
import numpy as np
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

    def load(model, options):
        run.loads += 1
        return tiny.load(max_batch=2).loaded

    def run(content=JSONL, *flags, name="in.jsonl", model=GRANITE):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        args = ["generate", model, "--input", tmp_path / name, "--output", run.out, *FLAGS, *flags]
        result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
        assert (result.exit_code, result.stdout) == (0, "")
        run.said = result.stderr
        return run.out.read_bytes()

    run.out, run.loads = tmp_path / "out.jsonl", 0
    monkeypatch.setattr("moejax.runs.run.load_checkpoint", load)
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
        assert list(row.values())[2:5] == [one.text, one.token_ids, one.finish_reason]
    assert len({tuple(row["token_ids"]) for row in rows[1:4]}) == 3
    assert (rows[5]["finish_reason"], "too long" in rows[5]["error"]) == ("error", True)
    assert [row.get("answer") for row in rows] == [None, 4, 4, 4, None, None, None]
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
        (b'{"prompt": "a", "temprature": 5}', "'temprature' looks like .* 'temperature'"),
        (b'{"prompt": "a", "n": 2, "samples": 3}', "n and samples both set samples"),
        (b'{"prompt": "a", "samples": 1000000000}', "samples must be .* to 1000000"),
        (b'{"prompt": "a", "system": "Be brief."}', "system needs a chat"),
        (b'{"prompt": "a", "tools": [{"name": "f"}]}', "tools needs a chat"),
        (b'{"prompt": "a", "logit_bias": {"5": 1}}', "'logit_bias' is not supported"),
        (b'{"body": {"prompt": "a", "verbosity": 1}}', "'verbosity' is not supported"),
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
@pytest.mark.exhaustive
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
    with results.open_results(run.out, []), refused("another run"):
        run()
    assert run.out.read_bytes() == edited
    run.out.unlink()
    (record := run.out.with_name("out.jsonl.run.json")).write_text("notes")
    with refused("is not the record of a run"):
        run()
    assert record.read_text() == "notes"


def negate_one_router(folder):
    def change(tensors):
        name = next(name for name in tensors if "router" in name)
        tensors[name] *= -1

    tiny.edit_tensors(folder / "model.safetensors", change)


def append_a_space(name):
    return lambda folder: (folder / name).write_text((folder / name).read_text() + " ")


@pytest.mark.parametrize(
    ("edit", "part"),
    [
        (negate_one_router, "weights"),
        (append_a_space("chat_template.jinja"), "chat_template.jinja"),
        (append_a_space("tokenizer.json"), "tokenizer.json"),
        (append_a_space("generation_config.json"), "generation_config.json"),
        (lambda folder: (folder / "special_tokens_map.json").write_text("{}"), "special_tokens"),
    ],
)
def test_a_run_does_not_resume_on_an_edited_model(run, tmp_path, edit, part):
    """The weights file is padded to 41 MB, so that a sample of its bytes would miss the router."""
    folder = tiny.copy("granite", tmp_path)
    padding = {"a.rotary_emb.inv_freq": np.zeros(41 * 10**6 // 4, np.float32)}
    tiny.edit_tensors(folder / "model.safetensors", lambda tensors: tensors.update(padding))
    run.out.write_bytes(run(model=folder).partition(b"\n")[0] + b"\n")
    edit(folder)
    with refused(f"was begun with another model, which differs in {part}"):
        run(model=folder)


def test_a_saved_models_identity_covers_its_weights_and_tokenizer(run, tmp_path):
    tiny.load().save(folder := tmp_path / "saved")
    run(model=folder)
    for pattern in ("*/tokenizer/chat_template.jinja", "*/weights/norm.values/0"):
        (path,) = folder.glob(pattern)
        path.write_bytes((original := path.read_bytes()) + b" ")
        with refused("another model"):
            run(model=folder)
        path.write_bytes(original)


def move(path):
    path.rename(path.with_name("moved.jsonl"))


def delete_a_line(path):
    path.write_bytes(path.read_bytes().partition(b"\n")[2])


def save_with_crlf(path):
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))


@pytest.mark.parametrize("disturb", [move, delete_a_line, save_with_crlf])
@pytest.mark.parametrize("after", [2, 7])
def test_no_result_is_lost_if_the_output_is_disturbed(run, monkeypatch, disturb, after):
    whole, add = run(), results.Results.add
    disturb(run.out)
    assert run() == whole
    run.out.unlink()

    def disturbed(self, key, fields):
        add(self, key, fields)
        if len(self) == after:
            disturb(self.path)

    monkeypatch.setattr(results.Results, "add", disturbed)
    assert run() == whole
    assert not list(run.out.parent.glob("*edited*"))


def test_a_note_that_is_added_during_a_run_is_kept(run, monkeypatch):
    whole, add = run(), results.Results.add
    run.out.unlink()

    def annotated(self, key, fields):
        add(self, key, fields)
        if len(self) == 2:
            self.path.write_bytes(self.path.read_bytes() + b"my note\n")

    monkeypatch.setattr(results.Results, "add", annotated)
    assert run() == whole
    assert run.out.with_name("out.edited-1.jsonl").read_bytes().endswith(b"my note\n")


def test_a_resumed_run_keeps_the_date_that_its_template_saw(run, monkeypatch):
    lm, content = tiny.load(max_batch=2), '{"prompt": "a", "samples": 2}'
    monkeypatch.setattr(lm.tokenizer, "chat_template", "{{ strftime_now('%Y-%m-%d') }}")
    run(content, "--chat")
    tiny.edit_json(run.out.with_name("out.jsonl.run.json"), date="2001-02-03")
    run.out.write_bytes(run.out.read_bytes().splitlines(keepends=True)[1])
    prompt = lm.tokenizer.encode("2001-02-03", add_special_tokens=False)
    want = lm.generate(prompt, temperature=3, max_new_tokens=6)
    assert parse(run(content, "--chat"))[0]["token_ids"] == want.token_ids


def test_tools_and_template_variables_come_from_flags_and_lines(run, tmp_path, monkeypatch):
    lm = tiny.load(max_batch=2)
    monkeypatch.setattr(lm.tokenizer, "chat_template", "{{ tools[0].name }}{{ a }}{{ b }}")
    (tmp_path / "tools.json").write_text('[{"name": "flag"}]')
    own = {"prompt": "x", "tools": [{"name": "own"}], "chat_template_kwargs": {"b": 3}}
    flags = ["--chat", "--tools", tmp_path / "tools.json", "--temperature", 0]
    flags += ["--chat-template-kwargs", '{"a": 1, "b": 2}']
    rows = parse(run(json.dumps([{"prompt": "x"}, own]), *flags))
    prompts = [lm.tokenizer.encode(text, add_special_tokens=False) for text in ("flag12", "own13")]
    want = lm.generate(prompts, max_new_tokens=6)
    assert [row["token_ids"] for row in rows] == [one.token_ids for one in want]


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_of_each_version_resumes(run, tmp_path, version):
    """The fixtures lack their last lines. Never change them."""
    want = run()
    shutil.copytree(tiny.FIXTURES / f"run-v{version}", tmp_path, dirs_exist_ok=True)
    assert run() == want
    assert "Resuming: 3 of 7" in run.said


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.exhaustive
def test_ten_times_the_prompts_need_no_more_device_memory_or_host_time_each(run, monkeypatch):
    """The host's time is this thread's, and the helper's that reads ahead. XLA has others."""
    held, add, helped, prefetch = [], results.Results.add, [], Scheduler.prefetch

    def timed(*args):
        start = time.thread_time()
        drawn = prefetch(*args)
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
    monkeypatch.setattr(Scheduler, "prefetch", timed)
    _, few, many = measure(10), measure(400), measure(4000)
    for count, (memory, seconds) in ((400, few), (4000, many)):
        print(f"{count} prompts: {memory:,} bytes on the device, {seconds * 1e3:.2f} ms each")
    assert many[0] <= few[0]
    assert many[1] < 1.5 * few[1]
