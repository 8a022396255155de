"""The options for loading a model. `load`, the commands' flags, runs and evals derive from them."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping
from typing import Any

from moejax.utils.arguments import as_tuple
from moejax.utils.tuning_tables import read_table
from moejax_kernels.dispatch import BACKENDS
from moejax_kernels.errors import ArgumentError, check_choice, check_integer
from moejax_kernels.quantization.formats import ACTIVATIONS
from moejax_models.context import OPERATIONS, KernelOptions
from moejax_models.parallel.mesh import Parallel
from moejax_models.weights.precision import Precision


def _option(default: Any, help: str, changes_results: bool = False) -> Any:
    """Runs and evals record an option that `changes_results` by more than the order of sums."""
    return dataclasses.field(default=default, metadata={"help": help, "results": changes_results})


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """Each field is a keyword argument of `moejax.load`, and a flag of the commands."""

    dtype: str = _option(
        "bfloat16", "bfloat16 or float32, for activations and unquantized weights.", True
    )
    quantize: str | None = _option(
        None,
        "fp8-block, fp8-tensor, mxfp8, mxfp4 or nvfp4 quantizes every linear and expert matrix "
        "while loading. A quantized checkpoint loads as it is, and cannot take another format.",
        True,
    )
    exclude: Iterable[str] = _option(
        (), "Wildcard patterns of weights to keep in, or dequantize to, the dtype.", True
    )
    fold_scales: bool | None = _option(
        None,
        "Whether MXFP8 matrices become block FP8, which Hopper multiplies natively. By default "
        "those do that move by at most 1e-5, and they are still saved as MXFP8.",
        True,
    )
    activations: str = _option(
        "auto",
        "fp8 rounds the inputs of quantized matrices to FP8, and unquantized does not. auto is fp8 "
        "for the 8-bit matrices that declare it.",
        True,
    )
    kv_cache: str = _option("auto", "auto keeps keys and values in the dtype; or fp8.", True)
    top_blocks: int | str | None = _option(
        None, "Another number of blocks for each query of sparse attention, or all.", True
    )
    layers: int | None = _option(
        None, "Keeps only this many of the first layers, and downloads only their weights.", True
    )
    backend: str | Mapping[str, str] = _option(
        "auto", f"auto, mosaic, triton or xla; or one for each of some of {', '.join(OPERATIONS)}."
    )
    tuning: str | os.PathLike[str] | None = _option(None, "A table that moejax tune wrote.")
    parallel: Parallel | None = _option(None, "Tensor and expert parallelism over several devices.")
    draft: str | os.PathLike[str] | None = _option(
        None, "The Hub id or folder of an Eagle or Eagle3 draft model. It changes no result."
    )
    draft_tokens: int = _option(3, "How many tokens the draft proposes in each round.")
    draft_layers: Iterable[int] | None = _option(
        None, "The layers whose inputs an Eagle3 reads, in place of those in its config."
    )
    max_context: int | None = _option(
        None, "The most tokens in a prompt and its reply: 32,768, or less if fewer fit."
    )
    max_batch: int | None = _option(None, "The most sequences that run at once: 128; 16 on a CPU.")
    cache_bytes: int | None = _option(
        None, "The KV cache's size on each device: what is free on a GPU, or 1 GiB on a CPU."
    )
    revision: str | None = _option(None, "A branch, tag or commit on the Hub.")
    trust_remote_code: bool = _option(False, "Lets the tokenizer run the checkpoint's own code.")

    def __post_init__(self) -> None:
        """Checks all that can be checked without a model."""
        object.__setattr__(self, "exclude", as_tuple(self.exclude))
        check_choice("activations", self.activations, ACTIVATIONS)
        check_choice("kv_cache", self.kv_cache, ("auto", "fp8"))
        named = self.backend if isinstance(self.backend, Mapping) else {"norm": self.backend}
        for operation, name in named.items():
            check_choice("an operation in backend", operation, OPERATIONS)
            check_choice("backend", name, BACKENDS)
        if not isinstance(self.parallel, Parallel | None):
            raise ArgumentError(f"parallel takes a moejax.Parallel; got {self.parallel!r:.60}")
        if self.layers is not None:
            check_integer("layers", self.layers, 1)
        check_integer("draft_tokens", self.draft_tokens, 1, 16)
        if self.draft is None and self.draft_layers is not None:
            raise ArgumentError("draft_layers needs a draft")
        _ = self.precision, self.kernels  # Making these checks the remaining options.

    @functools.cached_property
    def precision(self) -> Precision:
        return Precision(self.dtype, self.quantize, tuple(self.exclude), bool(self.fold_scales))

    @functools.cached_property
    def kernels(self) -> KernelOptions:
        tuning, parallel = read_table(self.tuning), self.parallel or Parallel()
        options = KernelOptions(self.activations, self.kv_cache, tuning=tuning, parallel=parallel)
        return options.with_backend(self.backend)

    def that_change_results(self) -> dict[str, Any]:
        """The options that runs and evaluations record, by name."""
        fields = (field for field in dataclasses.fields(self) if field.metadata["results"])
        return {field.name: getattr(self, field.name) for field in fields}
