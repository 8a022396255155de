"""`moejax tune`: the search for plans, and the files that keep them. See docs/tuning.md."""
