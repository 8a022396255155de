"""What the delta rule's backends share."""

from typing import NamedTuple

import jax

LEVELS = 6
CHUNK = 2**LEVELS  # The tokens that a prefill takes at once: the rows of one `wgmma`.
NORM_EPS = 1e-6  # This is added to the squared length of a query or a key.


class Tokens(NamedTuple):
    """q and k [T, key heads, K], v [T, heads, V], and log_decay and beta [T, heads]."""

    q: jax.Array
    k: jax.Array
    v: jax.Array
    log_decay: jax.Array
    beta: jax.Array
