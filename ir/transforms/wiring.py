"""Finds the stretches of a program that do the same again on other values, as layers do.

Each use of a value is described by its distances to the uses before and after it, and not by which
value it is. Two layers then read alike:

    h1 = f(h0, w0)      h0: used 1 ago      w0: new      h1: new, and used 1 later
    h2 = f(h1, w1)      h1: used 1 ago      w1: new      h2: new, and used 1 later
"""

from collections.abc import Hashable, Sequence
from itertools import accumulate, chain, pairwise
from typing import Generic, NamedTuple, TypeVar

V = TypeVar("V", bound=Hashable)


class Column(NamedTuple, Generic[V]):
    """The values in one place of each period."""

    values: list[V]
    is_new: bool  # whether that is each one's first use


class Wiring(Generic[V]):
    """A step has a form, which says all but which values it reads and writes, and those values."""

    def __init__(self, forms: Sequence[Hashable], uses: Sequence[Sequence[V]]) -> None:
        self._values = list(chain.from_iterable(uses))
        self._starts = list(accumulate(map(len, uses), initial=0))
        back, ahead, latest = [0] * len(self._values), [0] * len(self._values), dict[V, int]()
        for place, value in enumerate(self._values):
            if (before := latest.get(value)) is not None:
                back[place] = ahead[before] = place - before
            latest[value] = place
        self._back, self._ahead = back, ahead
        numbers: dict[Hashable, int] = {}
        # Equal for steps that are alike.
        self.kinds = [
            numbers.setdefault((form, *back[start:end], *ahead[start:end]), len(numbers))
            for form, (start, end) in zip(forms, pairwise(self._starts), strict=True)
        ]

    def periods(self, start: int, length: int) -> int:
        """How often these steps come in a row, if they share values with no steps further off than
        the next period. Only then can periods be taken out or put in."""
        kinds = self.kinds
        unlike = (n for n in range(start, len(kinds) - length) if kinds[n] != kinds[n + length])
        if (count := 1 + (next(unlike, len(kinds) - length) - start) // length) < 2:
            return 1
        first, end = self._starts[start], self._starts[start + length]
        return count if max(*self._back[first:end], *self._ahead[first:end]) <= end - first else 1

    def columns(self, start: int, length: int, count: int) -> list[Column[V]]:
        first, end = self._starts[start], self._starts[start + length]
        width = end - first
        return [
            Column(self._values[place : place + width * count : width], not self._back[place])
            for place in range(first, end)
        ]
