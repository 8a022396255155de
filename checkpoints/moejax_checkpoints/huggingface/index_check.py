"""Compares a checkpoint's index with its config, before any shard is downloaded.

Only names are known then. Whatever passes is checked again, with shapes and dtypes, in the shards.
"""

import bisect
from collections.abc import Collection, Sequence

from moejax_checkpoints.huggingface.names import NameTable, TensorName, as_fused, tensor_name_of
from moejax_kernels.errors import CheckpointError
from moejax_models.weights.specs import WeightSpec


def check_names(
    tensors: Collection[str], specs: Sequence[WeightSpec], table: NameTable, prefix: str
) -> None:
    """Raises if a weight has no tensor in any format, or a module's weight belongs to none."""
    names = sorted(tensors)
    # A tied head may have been saved too.
    unused = {name for name in names if name.endswith(".weight") and "lm_head" not in name}

    def has_tensor(name: str) -> bool:
        """A quantized weight's tensors have other endings than ".weight"."""
        module = name.removesuffix(".weight")
        place = bisect.bisect_left(names, module)
        return place < len(names) and names[place].startswith(module)

    def spelled(stored: TensorName, spec: WeightSpec) -> list[str]:
        experts = spec.shape[0] if "{expert}" in stored.name else 1
        return [stored.name.format(expert=expert) for expert in range(experts)]

    for spec in specs:
        if spec.role == "cache scales":  # They are optional.
            continue
        stored = tensor_name_of(table, spec.name, prefix)
        fused = as_fused(spec.name, stored)
        for name in spelled(fused if fused and fused.name in tensors else stored, spec):
            if not has_tensor(name):
                raise CheckpointError(f"tensor {name} is missing from the checkpoint's index")
            unused.discard(name)
    if unused:
        more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        raise CheckpointError(f"the config has no place for tensor {min(unused)!r}{more}")
