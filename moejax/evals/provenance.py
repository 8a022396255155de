"""What an evaluation records of the model that it ran on."""

import collections
import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from moejax.language_model import LanguageModel
from moejax.loading.backends import STEP_SIZES, by_operation, trace_choices
from moejax.loading.folding import format_names, has_folded_weights
from moejax.probes.intervention import summary
from moejax.utils import memory
from moejax_kernels.quantization.formats import fp8_inputs
from moejax_models import sizes
from moejax_models.config import ModelConfig
from moejax_models.layers.block_sparse import BlockSparseConfig
from moejax_models.layers.token_sparse import TokenSparseConfig


def model_record(lm: LanguageModel) -> dict[str, Any]:
    loaded, options = lm.loaded, lm.loaded.options
    target, limits = loaded.plan.target, loaded.plan.limits
    model = target.shard
    backends = collections.defaultdict(set)
    for choices in trace_choices([model], STEP_SIZES, limits.max_context).values():
        for operation, choice in by_operation(choices).items():
            backends[operation].add(choice.backend)
    is_rounded = any(fp8_inputs(sizes.matrices(model), options.activations))
    return {
        "source": loaded.name,
        "commit": loaded.source.commit,
        **options.that_change_results(),
        "fold_scales": has_folded_weights(target),
        "draft": options.draft and os.fspath(options.draft),
        "intervention": lm.intervention and summary(lm.intervention, loaded.points),
        "edited": loaded.is_edited,
        "family": model.config.family,
        "format": format_names(target, target.specs),
        "activations": "fp8" if is_rounded else "unquantized",
        "backends": {operation: sorted(backends[operation]) for operation in sorted(backends)},
        "device": memory.device_name(),
        "parallel": dataclasses.asdict(model.options.parallel),
        "max_batch": limits.max_batch,
    }


def dropped_shares(config: ModelConfig, lengths: Sequence[int]) -> dict[str, float | None]:
    """How often each kind of sparse attention left something out, by its key in the results."""
    kinds = {"dropped_block_share": BlockSparseConfig, "dropped_token_share": TokenSparseConfig}
    return {key: _dropped_share(config, lengths, kind) for key, kind in kinds.items()}


def _dropped_share(config: ModelConfig, lengths: Sequence[int], kind: Any) -> float | None:
    """The fraction of the queries that had more tokens than they could attend to.

    It is over the layers with this `kind` of attention, and None if the model has none. `lengths`
    counts each sequence's queries.
    """
    sparse = [one.attention for one in config.layers if isinstance(one.attention, kind)]
    dropped = [sum(n - attention.tokens_read(n) for n in lengths) for attention in sparse]
    return sum(dropped) / len(dropped) / sum(lengths) if dropped else None
