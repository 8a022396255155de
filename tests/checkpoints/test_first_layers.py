"""Loading only the first layers, and random weights for any config."""

import fnmatch
import json
import shutil

import jax
import numpy as np
import pytest

import moejax
from moejax import Record
from moejax.loading.options import LoadOptions
from moejax.loading.plan import abstract_target
from moejax_checkpoints import hub
from moejax_checkpoints.huggingface import safetensors
from moejax_checkpoints.opening import open_checkpoint
from tests.support import tiny
from tests.support.errors import refused

OPTIONS = {"dtype": "float32", "cache_bytes": 2**22}


@pytest.fixture
def on_the_hub(monkeypatch, tmp_path):
    """Serves a folder as a Hub model, and returns the folder that files are downloaded to."""

    def serve(folder):
        def download(repository, revision, patterns):
            for path in filter(lambda path: path.is_file(), folder.rglob("*")):
                name = path.relative_to(folder)
                if any(fnmatch.fnmatch(name.as_posix(), pattern) for pattern in patterns):
                    (tmp_path / "commit" / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(path, tmp_path / "commit" / name)
            return tmp_path / "commit"

        monkeypatch.setattr(hub, "_download", download)
        return tmp_path / "commit"

    return serve


@pytest.mark.parametrize("saved", [False, True])
def test_the_first_layer_needs_only_its_own_files(on_the_hub, tmp_path, saved):
    whole, folder = tiny.load("qwen3"), tmp_path / "published"
    if saved:
        whole.save(folder)
    else:  # With a shard for each tensor of the second layer's attention.
        shutil.copytree(tiny.FIXTURES / "qwen3", folder)
        index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
        moved = {name: f"{name}.safetensors" for name in index if "layers.1.self_attn" in name}
        for name, file in moved.items():
            shutil.copy(folder / index[name], folder / file)
        tiny.edit_json(folder / "model.safetensors.index.json", weight_map=index | moved)
    downloads = on_the_hub(folder)
    lm = moejax.load("someone/model", layers=1, **OPTIONS)
    assert list(folder.rglob("layers.1.*" if saved else "*layers.1.*"))
    assert not list(downloads.rglob("*layers.1.*"))
    want = whole.unembed(whole.trace([1, 2, 3], Record(hidden=[1])).hidden[1])
    np.testing.assert_allclose(lm.logits([1, 2, 3]), want, atol=1e-4)
    with refused("layers must be an integer from 1 to 2; got 3"):
        moejax.load(folder, layers=3)


def test_random_takes_a_dict_a_folder_or_a_hub_id(on_the_hub):
    folder, sources = tiny.FIXTURES / "granite", []
    downloads, config = on_the_hub(folder), json.loads((folder / "config.json").read_text())
    for source in (config, folder, "someone/model"):
        sources.append(moejax.random(source, seed=1, **OPTIONS))
        assert sources[-1].model.config == tiny.load("granite").model.config
    assert not list(downloads.glob("*.safetensors"))
    first, *others = (lm.logits([1, 2]) for lm in sources)
    np.testing.assert_array_equal(others, [first, first])
    assert (sources[0].tokenizer, sources[2].encode("Hi")) == (None, tiny.load().encode("Hi"))
    with refused("the config: hidden_size is missing"):
        moejax.random(config | {"hidden_size": None})
    with refused("must be one of minimax-m3, .*; got 'qwen3-30b'"):
        moejax.random("qwen3-30b")
    with refused("random takes a preset's name, a config"):
        moejax.random(3)


def as_one_shard(folder, tmp_path):
    """A copy of a checkpoint that has an index, whether or not the original has."""
    copy = shutil.copytree(folder, tmp_path / "published")
    for stem in ("model", "consolidated"):
        if (single := copy / f"{stem}.safetensors").exists():
            names = dict.fromkeys(tiny.read_tensors(single), f"{stem}-1.safetensors")
            (copy / f"{stem}.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
            single.rename(copy / f"{stem}-1.safetensors")
    return copy


def test_the_index_of_every_layout_passes(on_the_hub, tmp_path):
    folders = sorted({path.parent for path in tiny.FIXTURES.rglob("*.safetensors")})
    assert len(folders) > 30
    for folder in folders:
        downloads = on_the_hub(published := as_one_shard(folder, tmp_path))
        checkpoint = open_checkpoint("someone/model", None, None)
        specs = abstract_target(checkpoint, LoadOptions()).specs
        assert len(checkpoint.locate(specs)) == len(specs)
        for copy in (downloads, published):
            shutil.rmtree(copy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 3, "layer_types": None}, r"model.layers.2.\S+ is missing"),
        ({"num_hidden_layers": 1, "layer_types": None}, "no place for tensor 'model.layers.1."),
        ({"num_experts": 9, "num_local_experts": 9}, r"experts.\d.gate_proj.weight is missing"),
    ],
)
def test_a_wrong_config_is_refused_before_any_shard_is_downloaded(
    on_the_hub, tmp_path, change, message
):
    folder = as_one_shard(tiny.FIXTURES / "qwen3", tmp_path)
    tiny.edit_json(folder / "config.json", **change)
    downloads = on_the_hub(folder)
    with refused(message):
        moejax.load("someone/model", **OPTIONS)
    assert not list(downloads.glob("*.safetensors"))


def test_reads_in_several_threads_give_the_same_weights(monkeypatch):
    want = jax.tree.leaves(tiny.load("qwen3-mixed").model)
    monkeypatch.setattr(safetensors, "_READ_BYTES", 1001)
    got = jax.tree.leaves(moejax.load(tiny.FIXTURES / "qwen3-mixed", **OPTIONS).model)
    assert [np.asarray(a).tobytes() for a in got] == [np.asarray(a).tobytes() for a in want]
