"""The expert kernels on trained weights and real activations, with their outliers and skew."""

import jax.numpy as jnp
import numpy as np
import pytest

from moejax_kernels import QuantizedArray, Routing, experts, route, testing
from moejax_kernels.ops.experts import reference
from moejax_kernels.ops.routing import reference as routing_reference
from moejax_kernels.quantization.minifloats import FP8
from tests.support import arrays, granite
from tests.support.figures import report

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.fixture(scope="module")
def layer(request):
    path = request.config.getoption("--granite-layer")
    return dict(np.load(path)) if path else granite.record_layer()


@pytest.mark.parametrize(
    ("name", "tokens"),
    [("triton", 2), ("triton", 24), ("triton", 600), ("mosaic", 600), ("xla", 600)],
)
def test_real_experts(layer, name, tokens):
    matrices = [
        QuantizedArray(jnp.asarray(layer[m].view(FP8)), jnp.asarray(layer[f"{m}_scales"]))
        for m in ("gate", "up", "down")
    ]
    x = jnp.asarray(layer["x"][:tokens], jnp.bfloat16)
    logits = jnp.asarray(layer["logits"][:tokens])
    got = experts(x, *route(logits, Routing(top_k=8), backend=name), *matrices, backend=name)
    want = reference.experts(x, *routing_reference.route(logits, Routing(top_k=8)), *matrices, True)
    # Token by token, since the first one's huge activations would hide all the others.
    errors = [testing.error(*rows) for rows in zip(np.asarray(got), want, strict=True)]
    cost = np.median([testing.error(*r) for r in zip(want, layer["unquantized_out"], strict=False)])
    mean, worst = float(np.mean(errors)), float(max(errors))
    report(backend=name, tokens=tokens, mean=mean, worst=worst, fp8=float(cost))
    assert mean < 2 * arrays.FORMATS["fp8-block", "fp8"]
    assert worst < cost
