"""Edits: the users' functions that change a point's value, grouped so that a batch shares them."""

import dataclasses
import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from moejax.probes.functions import Token, TokenFunction, as_input, rows_at_once, trace_function
from moejax_kernels.errors import ArgumentError
from moejax_kernels.powers import next_power_of_2
from moejax_models.point_names import ModelPoints, Point
from moejax_models.weights.specs import size_in_bytes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class EditGroup:
    """Edits that compute the same, and differ only in their constants. Each is a variant.

    Attributes:
        shared: by their places among the function's constants, large ones that all variants have.
        tables: the others, each stacked over the variants.
    """

    function: TokenFunction = dataclasses.field(metadata={"static": True})
    shared: dict[int, jax.Array]
    tables: dict[int, jax.Array]

    def __call__(self, values: jax.Array, variants: jax.Array, tokens: Token) -> jax.Array:
        """Edits each row of `values` [T, ...] by its variant [T], or not at all if that is -1."""

        def edit_row(row: tuple[jax.Array, jax.Array, Token]) -> jax.Array:
            value, variant, token = row
            own = self.shared | {place: table[variant] for place, table in self.tables.items()}
            (new,) = self.function([own[n] for n in sorted(own)], value.astype(jnp.float32), token)
            return jnp.where(variant >= 0, new.astype(value.dtype), value)

        rows = values, variants, tokens
        count = rows_at_once(sum(size_in_bytes(t) // len(t) for t in self.tables.values()))
        if count >= len(values):
            return jax.vmap(edit_row)(rows)
        return lax.map(edit_row, rows, batch_size=count)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowEdits:
    """The edits of one point, for the T rows of one step.

    Attributes:
        variants: int32 [T, groups], the variant of each group that a row gets, or -1.
        tokens: arrays [T].
    """

    groups: tuple[EditGroup, ...]
    variants: Any
    tokens: Token

    def __call__(self, values: jax.Array) -> jax.Array:
        for number, group in enumerate(self.groups):
            values = group(values, self.variants[:, number], self.tokens)
        return values


def edits_of_rows(edits: RowEdits | None, rows: Any) -> RowEdits | None:
    """The edits of some of the rows, in the order of the indices `rows`."""
    if edits is None:
        return None
    return RowEdits(edits.groups, edits.variants[rows], Token(*(a[rows] for a in edits.tokens)))


class PointEdits(NamedTuple):
    """The groups that edit one point, and their `columns` among all of a call's groups."""

    groups: tuple[EditGroup, ...]
    columns: Any

    def of_rows(self, variants: Any, tokens: Token) -> RowEdits:
        """The edits of rows with these `variants` [T, all groups]."""
        return RowEdits(self.groups, variants[:, self.columns], tokens)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CallEdits:
    """All the edits of one call, in the order in which they apply, and each group's points."""

    groups: tuple[EditGroup, ...] = ()
    points: tuple[frozenset[Point], ...] = dataclasses.field(default=(), metadata={"static": True})

    def names_in(self, layer: int) -> set[str]:
        """The points of a layer that are edited."""
        return {name for points in self.points for at, name in points if at == layer}

    def at(self, point: Point) -> PointEdits | None:
        """A point's edits, if it has any."""
        own = [number for number, points in enumerate(self.points) if point in points]
        groups = tuple(self.groups[number] for number in own)
        return PointEdits(groups, np.array(own, np.int32)) if own else None


class _Key(NamedTuple):
    """What the edits of one group have in common. `order` is the place in their dictionaries."""

    order: int
    points: frozenset[Point]
    function: TokenFunction


def group_edits(each: Sequence[Any], points: ModelPoints) -> tuple[CallEdits, np.ndarray]:
    """Traces the `edit` of each intervention. It also returns their variants [each, groups]."""
    members: dict[_Key, dict[int, list[Any]]] = {}
    for number, edit in enumerate(each):
        for key, constants in _traced(edit, points):
            others = members.setdefault(key, {})
            # Large constants that are equal become one, so that a sweep holds no copies.
            for place, first in enumerate(next(iter(others.values()), ())):
                if _is_large(first, key.function) and _equal(first, constants[place]):
                    constants[place] = first
            others[number] = constants
    keys = sorted(members, key=lambda key: key.order)
    variants = np.full((len(each), len(keys)), -1, np.int32)
    for column, key in enumerate(keys):
        variants[list(members[key]), column] = np.arange(len(members[key]))
    groups = tuple(_group(key.function, list(members[key].values())) for key in keys)
    return CallEdits(groups, tuple(key.points for key in keys)), variants


def edit_digests(edit: Mapping[str, Any], points: ModelPoints) -> dict[str, str]:
    """By name, a digest of what each edit computes, its constants included."""
    digests = {name: hashlib.sha256() for name in edit}
    for key, constants in _traced(edit, points):
        digest = digests[list(edit)[key.order]]
        digest.update(key.function.digest)
        for constant in constants:
            raw = jax.random.key_data(constant) if _is_key(constant) else constant
            digest.update(np.asarray(raw).tobytes())
    return {name: digest.hexdigest()[:16] for name, digest in digests.items()}


def _traced(edit: Any, points: ModelPoints) -> Iterator[tuple[_Key, list[Any]]]:
    """Traces each function of one intervention, once for each shape among its points."""
    if not isinstance(edit, Mapping | None):
        raise ArgumentError(f"edit takes a dict of functions by point; got {edit!r:.60}")
    for order, (pattern, given) in enumerate((edit or {}).items()):
        by_shape: dict[tuple[int, ...], list[Point]] = {}
        for point in points.find_editable(pattern):
            by_shape.setdefault(points.shape(point), []).append(point)
        if not callable(given):
            raise ArgumentError(
                f"the edit of {pattern} must be a function of x and a token; got {given!r:.60}"
            )
        for shape, same in by_shape.items():
            what, value = f"the edit of {same[0]}", jax.ShapeDtypeStruct(shape, jnp.float32)
            function, constants = trace_function(given, value, f"{what}, on float32 {shape},")
            got = function.result
            is_array = isinstance(got, jax.ShapeDtypeStruct)
            if not is_array or got.shape != shape or not jnp.issubdtype(got.dtype, jnp.floating):
                found = f"{got.dtype} {got.shape}" if is_array else f"a {type(got).__name__}"
                raise ArgumentError(
                    f"{what} is given float32 {shape} and must return floats of that shape; it "
                    f"returned {found}"
                )
            yield _Key(order, frozenset(same), function), constants


def _group(function: TokenFunction, variants: list[list[Any]]) -> EditGroup:
    """Stacks the variants' constants. Their number is padded to a power of two."""
    variants += variants[:1] * (next_power_of_2(len(variants)) - len(variants))
    shared, tables = {}, {}
    for place, each in enumerate(zip(*variants, strict=True)):
        if _is_large(each[0], function) and all(one is each[0] for one in each):
            shared[place] = as_input(each[0])
        elif _is_key(each[0]):
            tables[place] = jnp.stack(list(map(as_input, each)))
        else:
            tables[place] = as_input(np.stack(jax.device_get(each)))
    return EditGroup(function, shared, tables)


def _is_large(constant: Any, function: TokenFunction) -> bool:
    """Small constants always go in tables, so that equal values do not make another program."""
    return not _is_key(constant) and constant.size > math.prod(function.result.shape)


def _is_key(constant: Any) -> bool:
    return jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key)


def _equal(a: Any, b: Any) -> bool:
    return a is b or np.array_equal(a, b)
