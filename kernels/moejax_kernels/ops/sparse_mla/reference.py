"""What `sparse_latent_attention` computes, in NumPy and float32, for one query with no pages."""

import numpy as np

from moejax_kernels.ops.mla import reference as dense


def attend(
    q_latent: np.ndarray, q_rope: np.ndarray, keys: np.ndarray, latents: np.ndarray,
    tokens: np.ndarray, scale: float,
) -> np.ndarray:  # fmt: skip
    """A query [heads, C or R], the keys [L, R] and latents [L, C] up to its own, and tokens [k]."""
    tokens = tokens[(tokens >= 0) & (tokens < len(keys))]
    if not tokens.size:
        return np.zeros(q_latent.shape, np.float32)
    return dense.attend(q_latent[None], q_rope[None], keys[tokens], latents[tokens], scale)[0]
