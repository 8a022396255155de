import jax.numpy as jnp
import numpy as np
import pytest

from moejax_kernels import Routing, route
from moejax_kernels.errors import ArgumentError
from moejax_kernels.routing import reference

GPU_BACKENDS = ("triton",)


@pytest.mark.parametrize(
    ("routing", "experts", "biased"),
    [
        (Routing(top_k=8), 128, False),
        (Routing(top_k=6, renormalize=False), 160, False),
        (Routing(top_k=4, scoring="sigmoid", scale=2.0), 128, True),
        (Routing(top_k=3, scoring="sigmoid", renormalize=False), 3, True),
    ],
)
def test_matches_the_reference(rng, backend, routing, experts, biased):
    logits = jnp.asarray(rng.standard_normal((9, experts), np.float32))
    bias = jnp.asarray(rng.standard_normal(experts, np.float32) - 3) if biased else None
    ids, weights = route(logits, routing, bias=bias, backend=backend)
    want_ids, want_weights = reference.route(logits, routing, bias)
    np.testing.assert_array_equal(ids, want_ids)
    np.testing.assert_allclose(weights, want_weights, rtol=1e-5)


@pytest.mark.parametrize(
    ("logits", "bias", "want"),
    [
        ([0, 0], [7.00, 7.01], {1: 1.0}),  # In bfloat16 the two biases would be equal.
        ([2, 1, 0, -1], [0, 0, 0, 1], {0: 0.7661, 3: 0.2339}),
        ([-17, -18, -30, -30], [12, 12, 0, 0], {0: 0.7311, 1: 0.2689}),  # Lost in score + bias.
    ],
)
def test_the_bias_chooses_but_does_not_weigh(backend, logits, bias, want):
    routing = Routing(top_k=len(want), scoring="sigmoid")
    logits, bias = jnp.array([logits], jnp.bfloat16), jnp.array(bias, jnp.float32)
    ids, weights = route(logits, routing, bias=bias, backend=backend)
    assert dict(zip(ids[0].tolist(), weights[0].tolist(), strict=True)) == pytest.approx(want, 1e-3)


def test_ties_go_to_the_lower_id_and_nan_stays_in_its_row(backend):
    logits = jnp.array([[1.0, 5.0, 1.0, 1.0, 0.0], [jnp.nan] * 5])
    ids, weights = route(logits, Routing(top_k=3), backend=backend)
    assert ids[0].tolist() == [1, 0, 2]
    assert weights[0].sum() == pytest.approx(1)
    assert set(ids[1].tolist()) <= set(range(5))


def test_bad_arguments_are_named():
    with pytest.raises(ArgumentError, match="top_k"):
        route(jnp.zeros((1, 4)), Routing(top_k=5))
    with pytest.raises(ArgumentError, match="bias must be float32"):
        route(jnp.zeros((1, 4)), Routing(top_k=1), bias=jnp.zeros(4, jnp.bfloat16))
