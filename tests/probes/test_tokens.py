"""Recording, replaying, forcing and banning the tokens of token-level sparse attention."""

import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moejax
from moejax import Intervention, Record, plots
from tests.checkpoints.test_families import OPTIONS
from tests.checkpoints.test_token_sparse import DEEPSEEK, GLM, whole
from tests.support import tiny
from tests.support.errors import refused

TOP_K = 22
RECORD = Record(blocks=True, values=["layers.*.attention.pattern", "*.block_scores"])


def as_mask(chosen):
    """Positions [T, k], with -1 for none -> bool [T, T]."""
    return (chosen[:, :, None] == np.arange(len(chosen))).any(1)


def test_the_recorded_tokens_are_transformers_and_later_layers_reuse_them():
    want = tiny.expected(GLM)
    trace = tiny.load(GLM).trace(whole(want), RECORD)
    assert (list(trace.blocks), trace.block_size) == ([0, 2], 1)
    for layer, source in enumerate([0, 0, 2, 2, 2]):
        chosen = as_mask(want[f"chosen_{source}"])
        np.testing.assert_array_equal(as_mask(trace.blocks[source][:, 0]), chosen)
        pattern = trace.values[f"layers.{layer}.attention.pattern"]
        np.testing.assert_array_equal(pattern.any(1), chosen)
    best = np.argsort(-trace.values["layers.2.attention.block_scores"][-1, 0])[:TOP_K]
    assert set(best) == set(want["chosen_2"][-1])
    image = plots.blocks(trace, 2).axes[0].images[0].get_array()
    np.testing.assert_array_equal(image.filled(0), as_mask(want["chosen_2"]))


def test_forcing_banning_and_replay():
    lm, want = tiny.load(GLM), tiny.expected(GLM)
    tokens, free = whole(want), as_mask(want["chosen_0"])
    rule = Intervention(force_blocks=[3, 50], ban_blocks=range(4, 20))
    ruled = lm.trace(tokens, RECORD, intervention=rule)
    chosen = as_mask(ruled.blocks[0][:, 0])
    assert (chosen[3:, 3].all(), chosen[50:, 50].all(), free[50:, 50].all()) == (True, True, False)
    assert not np.tril(chosen, -1)[:, 4:20].any()
    assert chosen.diagonal()[4:20].all()  # They have room, and a ban holds only for later tokens.
    assert (chosen.sum(1)[TOP_K + 16 :] == TOP_K).all()
    np.testing.assert_array_equal(ruled.values["layers.1.attention.pattern"].any(1), chosen)

    # Other tokens, which would choose otherwise, attend as the trace did, less what is banned.
    replay = Intervention(replay=ruled, ban_blocks={2: [3]})
    replayed = lm.trace(tokens[::-1], RECORD, intervention=replay)
    np.testing.assert_array_equal(replayed.blocks[0], ruled.blocks[0])
    kept = as_mask(ruled.blocks[2][:, 0])
    kept[4:, 3] = False
    np.testing.assert_array_equal(replayed.values["layers.4.attention.pattern"].any(1), kept)


@pytest.mark.slow
def test_rules_and_edited_scores_hold_in_decode():
    lm, prompt = tiny.load(DEEPSEEK), tiny.expected(DEEPSEEK)["prompt"]
    latest = {"*.block_scores": lambda x, token: jnp.arange(x.size, dtype=x.dtype)[None]}
    options = {"max_new_tokens": 3, "ignore_eos": True, "record": Record(blocks=True)}
    rule = Intervention(edit=latest, force_blocks=[0], ban_blocks=[139])
    last = lm.generate(prompt, intervention=rule, **options).trace.blocks[1][-1, 0]
    assert last.tolist() == [0, *range(120, 139), 140, 141]


def test_what_cannot_be_done_is_refused():
    lm = tiny.load(GLM)
    with refused("force_blocks cannot apply to layer 1"):
        lm.logits([1, 2], intervention=Intervention(force_blocks={1: [0]}))
    with refused("a query has room for 22"):
        lm.logits([1, 2], intervention=Intervention(force_blocks=range(23)))


def test_a_long_trace_is_plotted_in_cells_of_several_tokens():
    """Each query chose only the first token, which is one of the three in its cell."""
    chosen = {0: np.zeros((1200, 1, 1), np.int32)}
    empty = {name: {} for name in ("experts", "expert_weights", "hidden")}
    trace = moejax.Trace(token_ids=np.zeros(1200), tokens=[], blocks=chosen, block_size=1, **empty)
    image = plots.blocks(trace, 0).axes[0].images[0].get_array()
    assert image.shape == (400, 400)
    np.testing.assert_allclose(image[:, 0], 1 / 3)


@pytest.mark.slow
def test_an_evaluation_reports_the_queries_that_dropped_a_token(tmp_path):
    """Forty tokens go through the model. They are digits."""
    folder = tiny.copy(DEEPSEEK, tmp_path)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tiny.FIXTURES / "granite" / name, folder)
    tiny.edit_json(folder / "tokenizer.json", post_processor=None)
    (tmp_path / "a.txt").write_text("7" * 41)
    run = moejax.evaluate(moejax.load(folder, **OPTIONS), "perplexity", tmp_path / "a.txt")
    assert (run.results["dropped_token_share"], run.results["dropped_block_share"]) == (0.45, None)
    assert "45.0% of the sparse layers' queries dropped a token." in str(run)


@pytest.mark.slow
def test_adapters_on_every_projection_and_a_loss_on_the_indexer():
    """The selection has no gradient, so only a loss on the scores reaches the indexer."""
    lm, name = moejax.load(tiny.FIXTURES / DEEPSEEK, **OPTIONS), "layers.0.attention.block_scores"
    tokens = tiny.expected(DEEPSEEK)["prompt"][:40]
    lm.add_lora("attention", rank=2)

    def total(model):
        scores = model.forward(tokens, values=name)[1][name]
        return jnp.where(jnp.isfinite(scores), scores, 0).sum()

    value, gradients = nnx.jit(nnx.value_and_grad(total))(lm.model)
    own = gradients["layers"][0]["attention"]["indexer"]["head_weights"]
    weight = lm.model.layers[0].attention.indexer.head_weights.base_module.weight[...]
    # The scores are linear in this matrix.
    product = own["base_module"]["weight"][...] * weight
    assert float(product.sum()) == pytest.approx(float(value), rel=1e-4)
    assert own["update"]["lora_b"][...].any()
