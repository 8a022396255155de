"""The positions that a `Record` asks for, which may count from an end that is not known yet."""

import numbers
from typing import Any

import numpy as np

from moejax.utils.arguments import as_python, as_tuple
from moejax_kernels.errors import ArgumentError


class Positions:
    """An index, a slice or a list of indices; or None, for all."""

    def __init__(self, given: Any) -> None:
        given = slice(None) if given is None else as_python(given)
        if isinstance(given, slice):
            parts = [part for part in (given.start, given.stop, given.step) if part is not None]
            is_valid = all(map(_is_index, parts)) and (given.step is None or given.step > 0)
        else:
            given = as_tuple(given)
            is_valid = bool(given) and all(map(_is_index, given))
        if not is_valid:
            raise ArgumentError(
                "positions takes an integer, a list of integers, or a slice with a positive step; "
                f"got {given!r:.60}"
            )
        self._given: slice | tuple[int, ...] = given

    def of(self, length: int) -> np.ndarray:
        """The positions in a sequence of `length` tokens, without those that lie outside it."""
        if isinstance(self._given, slice):
            return np.arange(*self._given.indices(length))
        return np.array([p % length for p in self._given if -length <= p < length], np.int64)

    def possible(self, least: int, most: int) -> np.ndarray:
        """Marks what may be asked for, bool [most], if the length is from `least` to `most`."""
        wanted = np.zeros(most, bool)
        if isinstance(self._given, slice):
            if least == most or (self._given.start or 0) >= 0:
                wanted[self._given] = True
            else:
                wanted[self._given.indices(least)[0] : self._given.indices(most)[1]] = True
            return wanted
        for index in self._given:
            if not -most <= index < most:
                raise ArgumentError(
                    f"positions has {index}, and one of the sequences has at most {most:,} tokens"
                )
            wanted[index if index >= 0 else slice(max(least + index, 0), most + index + 1)] = True
        return wanted


def _is_index(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)
