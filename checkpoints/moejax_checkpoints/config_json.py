"""Checked access to the values in a checkpoint's config."""

import contextlib
import dataclasses
import json
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from moejax_kernels.errors import ArgumentError, CheckpointError

MAX_COUNT = 2**31 - 1  # Positions and indices are int32.
# Each limit is several times the largest published size. docs/models.md lists them.
_LIMITS = {
    key: limit
    for limit, keys in {
        64: "linear_conv_kernel_dim",
        2048: "linear_num_key_heads linear_num_value_heads linear_key_head_dim "
        "linear_value_head_dim",
        512: "num_hidden_layers n_layers num_nextn_predict_layers",
        4096: "num_attention_heads num_key_value_heads n_heads head_dim qk_nope_head_dim "
        "qk_rope_head_dim v_head_dim index_n_heads index_head_dim",
        2**14: "num_experts num_local_experts n_routed_experts n_shared_experts num_shared_experts",
        2**20: "hidden_size dim intermediate_size moe_intermediate_size hidden_dim "
        "expert_hidden_dim dense_intermediate_size shared_intermediate_size kv_lora_rank "
        "q_lora_rank shared_expert_intermediate_size index_topk",
        2**22: "vocab_size draft_vocab_size",
    }.items()
    for key in keys.split()
}


@dataclasses.dataclass(frozen=True)
class ConfigJson:
    """A JSON object from a config. An absent or null key takes its default, if it has one."""

    values: Mapping[str, Any]
    prefix: str = "config.json: "

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def with_defaults(self, **defaults: Any) -> "ConfigJson":
        """The same object, with a family's own values for the keys that it lacks."""
        missing = {key: value for key, value in defaults.items() if not self.has(key)}
        return ConfigJson({**self.values, **missing}, self.prefix)

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        kind = "a positive integer" if least else "0 or a positive integer"
        value = self._get(key, default, kind, lambda v: type(v) is int and v >= least)
        limit = _LIMITS.get(key, MAX_COUNT)
        if self.has(key) and value > limit:
            raise self.error(key, f"above moejax's limit of {limit:,}")
        return value

    def number(self, key: str, default: float | None = None, zero: bool = False) -> float:
        def valid(value: Any) -> bool:
            if type(value) not in (int, float):
                return False
            return 0 < value <= sys.float_info.max or (zero and value == 0)

        return float(self._get(key, default, "a positive number", valid))

    def flag(self, key: str, default: bool) -> bool:
        return self._get(key, default, "true or false", lambda v: type(v) is bool)

    def integers(self, key: str) -> list[int]:
        """A list of integers, which may be written as one integer, or left out if empty."""

        def valid(value: Any) -> bool:
            return all(type(v) is int for v in (value if type(value) is list else [value]))

        value = self._get(key, [], "a list of integers", valid)
        return value if isinstance(value, list) else [value]

    def text_value(self, key: str, default: str | None = None) -> str:
        return self._get(key, default, "a string", lambda v: type(v) is str)

    def strings(self, key: str) -> list[str]:
        def valid(value: Any) -> bool:
            return type(value) is list and all(type(v) is str for v in value)

        return self._get(key, [], "a list of strings", valid)

    def layer_kinds(self, key: str, kinds: Collection[str], count: int) -> list[str]:
        """One of `kinds` for each of `count` layers, or an empty list if the key is absent."""
        names = self.strings(key)
        if self.has(key) and (len(names) != count or not set(names) <= set(kinds)):
            raise self.error(key, f"but must list {count} of {', '.join(kinds)}")
        return names

    def block(self, key: str) -> tuple[int, int]:
        sizes = self.integers(key)
        if len(sizes) != 2 or min(sizes) < 1:
            raise self.error(key, "but must be two positive integers")
        return sizes[0], sizes[1]

    def text(self) -> "ConfigJson":
        """The text model's settings, which a model with a vision tower keeps in a section."""
        return self.section("text_config") if self.has("text_config") else self

    def section(self, key: str) -> "ConfigJson":
        values = self._get(key, {}, "an object", lambda v: type(v) is dict)
        return ConfigJson(values, f"{self.prefix}{key}.")

    def only(self, key: str, *implemented: Any) -> None:
        """Refuses a feature: `key` must be absent or have one of the `implemented` values."""
        if self.has(key) and self.values[key] not in implemented:
            raise self.error(key, "which moejax does not implement")

    def error(self, key: str, complaint: str) -> CheckpointError:
        value = json.dumps(self.values.get(key))
        value = value if len(value) <= 120 else value[:117] + "..."
        return CheckpointError(f"{self.prefix}{key} is {value}, {complaint}")

    @contextlib.contextmanager
    def attributed_to(self, key: str) -> Iterator[None]:
        """Reports a bad argument that is found inside as a fault of `key`."""
        try:
            yield
        except ArgumentError as error:
            raise self.error(key, f"and {error}") from error

    def _get(self, key: str, default: Any, kind: str, valid: Callable[[Any], bool]) -> Any:
        if not self.has(key):
            if default is None:
                raise CheckpointError(f"{self.prefix}{key} is missing")
            return default
        if not valid(self.values[key]):
            raise self.error(key, f"but must be {kind}")
        return self.values[key]
