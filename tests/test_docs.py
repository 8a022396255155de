"""The examples in the docs run, on a tiny model, and do what they say."""

import inspect
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import moejax
import moejax_kernels
from moejax import plots
from moejax.cli import app
from tests.support import tiny
from tests.support.commands import check_flags
from tests.support.granite import GRANITE
from tests.support.tiny import FIXTURES

DOCS = Path(__file__).parents[1] / "docs"
PAGES = [*sorted(DOCS.parent.glob("*.md")), *sorted(DOCS.glob("*.md"))]
PAGE = (DOCS / "activations.md").read_text()


def examples(text):
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def commands(text):
    """The arguments of each `moejax` command in the shell examples."""
    code = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).replace("\\\n", "")
    lines = [shlex.split(line.split(" > ")[0], comments=True) for line in code.splitlines()]
    return [words[1:] for words in lines if words[:1] == ["moejax"]]


def on_a_tiny_model(text):
    """Puts the tiny Granite, which has two layers, in this folder. Its template reads tools."""
    template = tiny.copy("granite", Path()) / "chat_template.jinja"
    template.write_text("{{ tools or '' }}" + template.read_text())
    text = text.replace(GRANITE, "./granite")
    return re.sub(r"(layers\.|layer=|\[|\{)(4|12)\b", r"\g<1>1", text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_examples_parse(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]
            assert anchor in slugs, f"{target}#{anchor}"
    for code in examples(text):
        compile(code, page.name, "exec")
    for words in commands(text):
        check_flags(words)


def test_every_public_name_and_argument_is_documented():
    reference = (DOCS / "reference.md").read_text()
    manual = set(re.findall(r"\w+", "".join(page.read_text() for page in DOCS.glob("*.md"))))
    public = [(n, getattr(m, n)) for m in (moejax, plots, moejax_kernels) for n in m.__all__]
    public += [item for item in vars(moejax.LanguageModel).items() if item[0][0] != "_"]
    assert [name for name, _ in public if not re.search(rf"`{name}[`(]", reference)] == []
    for name, value in public:
        if inspect.isfunction(value):
            assert set(inspect.signature(value).parameters) - {"self"} <= manual, name


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    ["../README", "tutorial", "python", "instruments", "kernels", "formats", "saving", "runs"],
)
def test_a_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("prompts.jsonl").write_text('{"prompt": "The capital of France is"}')
    text = on_a_tiny_model((DOCS / f"{page}.md").read_text())
    code = "\n".join(examples(text))
    exec(code, {"__name__": "example"})
    assert capsys.readouterr().out.count("\n") >= code.count("print(")
    for words in commands(text):
        assert CliRunner().invoke(app, words, catch_exceptions=False).exit_code == 0


def test_each_everyday_job_takes_at_most_five_lines():
    jobs = examples(PAGE.split("## Five everyday jobs")[1].split("\n## ")[0])
    assert len(jobs) == 5
    assert max(len(job.splitlines()) for job in jobs) <= 5


@pytest.mark.slow
def test_the_examples():
    code = "\n".join(examples(PAGE)).replace("layers.12", "layers.1")
    source = f"{str(FIXTURES / 'granite')!r}, dtype='float32', cache_bytes=2**22"
    exec(code.replace(f'"{GRANITE}"', source), made := {})
    clean, name, d = made["clean"], made["name"], made["d"]
    assert made["router_logits"].shape == (25, 5)
    assert made["expert_outputs"].shape == (2, 144)
    # This tokenizer has a token for each byte, so the two prompts agree at position 3.
    assert (
        made["patched"].token_ids
        == made["lm"].generate(made["germany"], max_new_tokens=4).token_ids
    )
    np.testing.assert_allclose(made["projected"].values[name] @ d, 0, atol=1e-4)
    steered = made["steered"].trace
    plain = made["lm"].trace(steered.token_ids, made["Record"](values=name)).values[name]
    added = np.outer(np.arange(28) >= 25, 4 * d)
    np.testing.assert_allclose(steered.values[name] - plain, added, atol=1e-4)
    assert (made["sums"]["tokens"], made["sums"]["by_expert"].shape) == (25 + 26, (5,))
    np.testing.assert_allclose(made["lens"], made["lm"].unembed(clean)[-1], atol=1e-4)


@pytest.mark.slow
def test_the_examples_of_training(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples(on_a_tiny_model((DOCS / "training.md").read_text()))), made := {})
    assert '"num_local_experts": 4' in (tmp_path / "granite-tuned/config.json").read_text()
    assert made["by_weights"]["layers"][0]["moe"]["router"]["weight"][...].any()
    # This is the last layer, so only the last token's output can matter. There is a token for
    # each of the 31 bytes, after the one that begins a sequence.
    assert made["by_activation"][0].any(1).tolist() == [False] * 31 + [True]
