"""`moejax.evaluate` and `moejax.compare`. See docs/evals.md."""
