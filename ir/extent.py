"""Integer expressions for sizes, strides and indices.

An `Extent` is an int or a `Symbolic`: a polynomial over atoms, kept in one canonical form, so that
`==` means equal for every value of the symbols. Symbols are never negative.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import ClassVar, cast
from weakref import WeakValueDictionary


@dataclass(frozen=True, order=True)
class Atom:
    """A symbol, or one of `FUNCTIONS` applied to two extents. The text identifies it."""

    text: str
    function: str | None = field(default=None, compare=False)
    arguments: tuple[Extent, ...] = field(default=(), compare=False)


Monomial = tuple[Atom, ...]


class Symbolic:
    """A polynomial that is not a constant. `str()` gives Python source, over `FUNCTIONS`."""

    terms: tuple[tuple[Monomial, int], ...]
    _text: str
    # Equal ones are one object, so that shapes hash and compare without running any Python.
    _by_text: ClassVar[WeakValueDictionary[str, Symbolic]] = WeakValueDictionary()
    _lock = threading.RLock()

    def __new__(cls, terms: tuple[tuple[Monomial, int], ...]) -> Symbolic:
        made = super().__new__(cls)
        made.terms = terms
        made._text = " + ".join(_term_text(*term) for term in terms).replace("+ -", "- ")
        with cls._lock:
            return cls._by_text.setdefault(made._text, made)

    def __reduce__(self) -> tuple[object, ...]:
        return Symbolic, (self.terms,)

    def __repr__(self) -> str:
        return self._text

    def __add__(self, other: Extent) -> Extent:
        return _add(self, other)

    def __mul__(self, other: Extent) -> Extent:
        return _multiply(self, other)

    def __sub__(self, other: Extent) -> Extent:
        return self + -other

    def __rsub__(self, other: Extent) -> Extent:
        return -self + other

    def __neg__(self) -> Extent:
        return self * -1

    __radd__ = __add__
    __rmul__ = __mul__

    @cached_property
    def symbols(self) -> frozenset[str]:
        atoms = (atom for monomial, _ in self.terms for atom in monomial)
        return frozenset().union(*map(atom_symbols, atoms))


Extent = int | Symbolic
Shape = tuple[Extent, ...]
Sizes = Mapping[str, int]


@lru_cache(maxsize=1 << 12)
def symbol(name: str) -> Symbolic:
    return Symbolic((((Atom(name),), 1),))


def symbols_of(extent: Extent) -> frozenset[str]:
    return frozenset() if isinstance(extent, int) else extent.symbols


def atom_symbols(atom: Atom) -> frozenset[str]:
    if atom.function is None:
        return frozenset([atom.text])
    return frozenset().union(*map(symbols_of, atom.arguments))


def terms_of(extent: Extent) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(extent, Symbolic):
        return extent.terms
    return (((), extent),) if extent else ()


def from_terms(terms: Iterable[tuple[Monomial, int]]) -> Extent:
    totals: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        totals[monomial] = totals.get(monomial, 0) + coefficient
    constant = totals.pop((), 0)
    variable = sorted(term for term in totals.items() if term[1])
    return Symbolic((*variable, *terms_of(constant))) if variable else constant


def product(extents: Iterable[Extent]) -> Extent:
    return math.prod(extents)


def dot(index: Iterable[Extent], strides: Iterable[Extent]) -> Extent:
    return sum(position * stride for position, stride in zip(index, strides, strict=True))


@lru_cache(maxsize=1 << 12)
def row_major_strides(shape: Shape) -> Shape:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def never_negative(extent: Extent) -> bool:
    """True only where that can be seen from the form."""
    return all(
        coefficient > 0 and all(map(_atom_never_negative, monomial))
        for monomial, coefficient in terms_of(extent)
    )


@lru_cache(maxsize=1 << 14)
def split_multiples(dividend: Extent, divisor: Extent) -> tuple[Extent, Extent]:
    """Returns (q, r) with dividend == q * divisor + r, where r has the terms that do not divide."""
    if divisor == 0:
        return 0, dividend
    lead, lead_coefficient = max(terms_of(divisor), key=_degree_order)
    quotient: Extent = 0
    kept: Extent = 0
    while dividend != 0:
        monomial, coefficient = max(terms_of(dividend), key=_degree_order)
        cofactor = _without(monomial, lead)
        if cofactor is None or coefficient % lead_coefficient:
            term = from_terms([(monomial, coefficient)])
            kept, dividend = kept + term, dividend - term
        else:
            step = from_terms([(cofactor, coefficient // lead_coefficient)])
            quotient, dividend = quotient + step, dividend - step * divisor
    return quotient, kept


def exact_quotient(dividend: Extent, divisor: Extent) -> Extent | None:
    """The quotient, if the division is exact for every value of the symbols."""
    quotient, rest = split_multiples(dividend, divisor)
    return quotient if rest == 0 else None


def floor_div(dividend: Extent, divisor: Extent) -> Extent:
    """Rounds down. A divisor of 0, which only an empty tensor gives, yields 0."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor if divisor else 0
    return _divide("floorDiv", dividend, divisor)


def ceil_div(dividend: Extent, divisor: Extent) -> Extent:
    if isinstance(dividend, int) and isinstance(divisor, int):
        return -(-dividend // divisor) if divisor else 0
    return _divide("ceilDiv", dividend, divisor)


def minimum(first: Extent, second: Extent) -> Extent:
    if never_negative(second - first):
        return first
    return second if never_negative(first - second) else _apply("min", first, second)


def maximum(first: Extent, second: Extent) -> Extent:
    if never_negative(first - second):
        return first
    return second if never_negative(second - first) else _apply("max", first, second)


Function = Callable[[Extent, Extent], Extent]
FUNCTIONS: Mapping[str, Function] = {
    "floorDiv": floor_div,
    "ceilDiv": ceil_div,
    "min": minimum,
    "max": maximum,
}


def substitute(
    extent: Extent, values: Mapping[str, Extent], functions: Mapping[str, Function] = FUNCTIONS
) -> Extent:
    """Replaces the symbols that `values` names, all at once."""
    if isinstance(extent, int):
        return extent

    def replace(atom: Atom) -> Extent:
        if atom.function is None:
            return values[atom.text] if atom.text in values else symbol(atom.text)
        first, second = (substitute(argument, values, functions) for argument in atom.arguments)
        return functions[atom.function](first, second)

    monomials, coefficients = zip(*extent.terms, strict=True)
    return dot(coefficients, (product(map(replace, monomial)) for monomial in monomials))


def evaluate(extent: Extent, sizes: Sizes) -> int:
    if isinstance(extent, int):
        return extent
    total = 0
    for monomial, term in extent.terms:
        for atom in monomial:
            if atom.function is None:
                term *= sizes[atom.text]
            else:
                term *= cast(int, FUNCTIONS[atom.function](*evaluate_all(atom.arguments, sizes)))
        total += term
    return total


def evaluate_all(extents: Iterable[Extent], sizes: Sizes) -> tuple[int, ...]:
    return tuple([n if isinstance(n, int) else evaluate(n, sizes) for n in extents])


@lru_cache(maxsize=1 << 14)
def _add(first: Symbolic, second: Extent) -> Extent:
    return from_terms(first.terms + terms_of(second))


@lru_cache(maxsize=1 << 14)
def _multiply(first: Symbolic, second: Extent) -> Extent:
    return from_terms(
        (tuple(sorted(left + right)), left_coefficient * right_coefficient)
        for left, left_coefficient in first.terms
        for right, right_coefficient in terms_of(second)
    )


def _divide(function: str, dividend: Extent, divisor: Extent) -> Extent:
    if divisor == 0:
        return 0
    exact = exact_quotient(dividend, divisor)
    return _apply(function, dividend, divisor) if exact is None else exact


def _apply(function: str, first: Extent, second: Extent) -> Symbolic:
    return Symbolic((((Atom(f"{function}({first}, {second})", function, (first, second)),), 1),))


def _atom_never_negative(atom: Atom) -> bool:
    holds_for = any if atom.function == "max" else all
    return holds_for(map(never_negative, atom.arguments))


def _degree_order(term: tuple[Monomial, int]) -> tuple[int, Monomial]:
    """An order that multiplication preserves, which is what makes long division end."""
    return len(term[0]), term[0][::-1]


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _term_text(monomial: Monomial, coefficient: int) -> str:
    atoms = [atom.text for atom in monomial]
    if atoms and abs(coefficient) == 1:
        return ("-" if coefficient < 0 else "") + " * ".join(atoms)
    return " * ".join([str(coefficient), *atoms])


@dataclass(frozen=True)
class Requirement:
    """`left == right`, or `left <= right`, which can only be checked once sizes are known."""

    left: Extent
    right: Extent
    equal: bool

    def holds(self, sizes: Sizes) -> bool:
        left, right = evaluate(self.left, sizes), evaluate(self.right, sizes)
        return left == right if self.equal else left <= right

    def complaint(self, sizes: Sizes, subject: str) -> str:
        left, right = evaluate(self.left, sizes), evaluate(self.right, sizes)
        if self.equal:
            return f"{subject} must be equal, but are {left} and {right}"
        return f"{subject} must be at least {left}, but is {right}"


def exceeds(size: Extent, limit: int, sizes: Sizes, guards: list[Requirement]) -> bool:
    """At these sizes. It adds the guard under which the answer stays the same."""
    is_over = evaluate(size, sizes) > limit
    low, high = (limit + 1, size) if is_over else (size, limit)
    guards.append(Requirement(low, high, equal=False))
    return is_over
