"""lm-eval's own tasks on transformers, against the same on our model class and `evaluate`."""

import json
import subprocess
import sys

import numpy as np
import pytest

import moejax
from tests.support import datasets, tiny
from tests.support.errors import refused

pytestmark = pytest.mark.slow

GRANITE = tiny.FIXTURES / "granite"


@pytest.fixture(scope="module")
def tasks():
    from lm_eval.tasks import TaskManager

    return TaskManager()


@pytest.fixture(scope="module")
def models():
    from lm_eval.models.huggingface import HFLM

    from moejax.harness import HarnessModel
    from tests.support import oracle  # noqa: F401  (It makes PyTorch's first cosine.)

    theirs = HFLM(str(GRANITE), dtype="float32", device="cpu", max_length=2048)
    return theirs, HarnessModel(tiny.load())


@pytest.fixture
def run(monkeypatch, tasks):
    import lm_eval
    from datasets import Dataset, DatasetDict

    def local(path, name):
        splits = {"train": datasets.TRAIN, "test": datasets.TEST}
        if path == "cais/mmlu":
            splits = {split: datasets.questions(name, split) for split in ("dev", "test")}
        return DatasetDict({split: Dataset.from_list(rows) for split, rows in splits.items()})

    def run(model, task, **options):
        done = lm_eval.simple_evaluate(model, tasks=[task], task_manager=tasks, **options)
        return done["samples"][task]

    monkeypatch.setattr("datasets.load_dataset", local)
    return run


def as_text(prompt):
    if isinstance(prompt, str):
        return prompt
    tokenizer = tiny.load().tokenizer
    return tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.exhaustive(keep=["True"])
def test_gsm8k(run, models, data, chat):
    options = {"apply_chat_template": chat, "gen_kwargs": {"max_gen_toks": 12}}
    want, got = (run(model, "gsm8k", **options) for model in models)
    assert [sample["resps"] for sample in got] == [sample["resps"] for sample in want]
    ours = moejax.evaluate(tiny.load(), "gsm8k", data, chat=chat, max_new_tokens=12).samples
    for theirs in want:
        own = ours[theirs["doc_id"]]
        assert as_text(own["prompt"]) == theirs["arguments"][0][0]
        assert chat or own["output"] == theirs["resps"][0][0]  # See `test_mmlu`.


@pytest.mark.parametrize("chat", [False, True])
def test_mmlu(run, models, data, chat):
    options = {"apply_chat_template": chat, "num_fewshot": 2}
    want, got = (run(model, "mmlu_world_religions", **options) for model in models)
    logprobs = np.array([sample["filtered_resps"] for sample in want])
    np.testing.assert_allclose([sample["filtered_resps"] for sample in got], logprobs, atol=1e-4)
    ours = moejax.evaluate(
        tiny.load(), "mmlu", data, shots=2, chat=chat, subjects="world_religions"
    )
    for own, theirs, scores in zip(ours.samples, want, logprobs[..., 0], strict=True):
        assert as_text(own["prompt"]) == theirs["arguments"][0][0]
        # lm-eval puts a start token before a chat whose template has none; transformers does not.
        assert chat or own["logprobs"] == pytest.approx(scores, abs=1e-4)


def test_our_filters_agree_with_lm_evals_on_random_answers(run, models, data, answering, rng):
    pieces = ["#### ", "1", "2", "000", ",000", ".", "$", "-", ",", " ", "\n", "so"]
    datasets_test = [{"question": "?", "answer": f"#### {a}"} for a in ("1", "1,000", "-2")] * 200
    texts = ["".join(rng.choice(pieces, rng.integers(1, 6))) for _ in datasets_test]
    datasets.write_jsonl(data / "gsm8k/test.jsonl", datasets_test)
    ours = moejax.evaluate(answering(texts), "gsm8k", data, shots=0).samples
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets, "TEST", datasets_test)
        patch.setattr(models[1], "generate_until", lambda requests: texts)
        want = run(models[1], "gsm8k", num_fewshot=0)
    assert [ours[s["doc_id"]][s["filter"]] for s in want] == [s["exact_match"] for s in want]
    assert {s["filter"] for s in want if s["exact_match"]} == {"strict-match", "flexible-extract"}


def test_rolling_windows_greedy_flags_and_refusals(models, monkeypatch):
    from lm_eval.api.instance import Instance

    from moejax.harness import HarnessModel

    def requests(*arguments):
        return [Instance("loglikelihood", {}, args, 0) for args in arguments]

    theirs, ours = models[0], HarnessModel(str(GRANITE), dtype="float32", max_context=33)
    monkeypatch.setattr(theirs, "_max_length", 32)
    texts = requests(("Short.",), ("A text of several windows. " * 4,))
    assert ours.loglikelihood_rolling(texts) == pytest.approx(theirs.loglikelihood_rolling(texts))
    ids = tiny.load().encode("Hi")
    best = tiny.load().generate(ids, max_new_tokens=3, ignore_eos=True).token_ids
    pairs = [(None, ids, best), (None, ids, [*best[:2], best[2] ^ 1])]
    assert [greedy for _, greedy in ours._loglikelihood_tokens(pairs)] == [True, False]
    with refused("request 0 is too long"):
        ours.loglikelihood(requests(("x" * 40, "y")))
    with refused("no generation argument num_beams"):
        ours.generate_until(requests(("x", {"num_beams": 2})))


def test_lm_evals_usual_model_arguments(monkeypatch, answering):
    from lm_eval.api.instance import Instance

    from moejax.harness import HarnessModel

    lm, chat = tiny.load(), [{"role": "user", "content": "a</s>"}]
    bos, eos = lm.tokenizer.bos_token_id, lm.tokenizer.eos_token_id
    assert HarnessModel(lm).tok_encode("a")[0] == bos
    assert bos not in HarnessModel(lm, add_bos_token=False).tok_encode("a")
    with refused("request 0 is too long: .* max_length is 8"):
        HarnessModel(lm, max_length=8).loglikelihood([Instance("", {}, ("x" * 9, "y"), 0)])
    with refused("no model argument parallelize"):
        HarnessModel(str(GRANITE), parallelize=True)

    template = "{{ messages[0].content }}{{ '<think>' if enable_thinking else '</think>' }}"
    monkeypatch.setattr(lm.tokenizer, "chat_template", template)
    thinking, plain = (HarnessModel(lm, enable_thinking=flag) for flag in (True, False))
    ids = plain.tok_encode(plain.apply_chat_template(chat))
    assert (lm.tokenizer.decode(ids), eos in ids) == ("a</s></think>", False)
    with refused("this model reasons before it answers a chat"):
        thinking.loglikelihood([Instance("", {}, (thinking.apply_chat_template(chat), "A"), 0)])

    model = HarnessModel(answering(["So.\nDone: 12\nMore"]), think_end_token="Done:")
    assert model.generate_until([Instance("", {}, ("Q", {"until": ["\n"]}), 0)]) == ["12"]


@pytest.mark.exhaustive
def test_lm_evals_command_line(data, tmp_path):
    task = {
        "task": "sums",
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(data / "gsm8k/test.jsonl")},
            "cache_dir": str(tmp_path / "cache"),
        },
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "question",
        "doc_to_target": "answer",
    }
    (tmp_path / "sums.yaml").write_text(json.dumps(task))
    flags = ["--model", "moejax", "--model_args", f"pretrained={GRANITE},dtype=float32"]
    flags += ["--tasks", "sums", "--include_path", tmp_path, "--output_path", tmp_path / "out"]
    subprocess.run([sys.executable, "-m", "moejax.harness", *flags], check=True)
    (path,) = tmp_path.glob("out/**/results*.json")
    got = json.loads(path.read_text())["results"]["sums"]["perplexity,none"]
    want = tiny.load().score(*zip(*(item.values() for item in datasets.TEST), strict=True))
    assert np.log(got) == pytest.approx(-np.mean(want), rel=1e-5)
