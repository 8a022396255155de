"""What `latent_heads` computes, written plainly in NumPy and float32, with no pages."""

import numpy as np

from moejax_kernels.ops.mla import reference


def attend(
    q_nope: np.ndarray, q_rope: np.ndarray, up: np.ndarray, keys: np.ndarray, latents: np.ndarray,
    scale: float,
) -> np.ndarray:  # fmt: skip
    """One sequence: its last queries [T, heads, N or R], its keys [L, R] and latents [L, C]."""
    q_nope, up = (np.asarray(a).astype(np.float32) for a in (q_nope, up))
    keys_up, values_up = np.split(up, q_nope.shape[2:], 1)
    q_latent = np.einsum("thd,hdc->thc", q_nope, keys_up, optimize=True)
    out = reference.attend(q_latent, q_rope, keys, latents, scale)
    return np.einsum("thc,hdc->thd", out, values_up, optimize=True)
