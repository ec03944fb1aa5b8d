"""The sizes and numbers that may change between calls, and what a capture assumed about them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import sympy
import torch

from shardfuse.frontend.pytorch.graph.nodes import CaptureError
from shardfuse.frontend.pytorch.torch_symbolic import (
    SYMPY_INTERP,
    ConstantSource,
    DimDynamic,
    EphemeralSource,
    FloorDiv,
    Mod,
    PythonMod,
    PythonPrinter,
    new_environment,
    remembering,
)
from shardfuse.ir import extent
from shardfuse.ir.extent import Extent
from shardfuse.multidevice.execution.arguments import KnownSizes

# A value for each symbol, in the order that they were made. Those read at breaks come last.
Numbers = Sequence[float]
_DIVISIONS = (FloorDiv, Mod, PythonMod)
_MOST_DIVISIONS = 4  # in one size that has a remainder


class Broken(NamedTuple):
    text: str
    # If the capture serves one value of a symbol: that symbol's place, and the value.
    place: int | None = None
    fixed: Any = None


class Symbols:
    def __init__(self) -> None:
        self.environment = new_environment()
        self._made: list[sympy.Symbol] = []
        self._sizes: dict[sympy.Symbol, Any] = {}
        self._sharded: list[tuple[Any, int]] = []
        self._first_sizes: list[Any] = []  # one of these is the batch's
        # Each with its value in the capture, and the line that reads it.
        self._read: dict[sympy.Symbol, tuple[float, str]] = {}
        self._functions: dict[tuple[Any, ...], Callable[..., list[Any]]] = {}

    def size(self, now: int, ranks: int, is_first: bool) -> Any:
        """A SymInt for an axis that this many ranks share."""
        size = self.number(now)
        self._sizes[self._made[-1]] = size
        self._first_sizes += [size] * is_first
        self._sharded += [(size, ranks)] * (ranks > 1)
        return size

    def number(self, now: float) -> Any:
        symbol, number = self._new(now, ConstantSource(f"number{len(self._made)}"))
        self._made.append(symbol)
        return number

    def read(self, now: float, line: str) -> Any:
        """For a number that the host reads at a break."""
        # Of two equal symbols, torch replaces the ephemeral one.
        symbol, number = self._new(now, EphemeralSource(f"read{len(self._read)}"))
        self._read[symbol] = now, line
        return number

    def _new(self, now: float, source: Any) -> tuple[sympy.Symbol, Any]:
        environment = self.environment
        if isinstance(now, int):
            symbol = environment.create_symbol(now, source, DimDynamic.DYNAMIC)
            number: Any = environment.create_symintnode(symbol, hint=now, source=source)
            return symbol, number if type(number) is int else type(number)(remembering(number.node))
        symbol = environment.create_unspecified_symbol(float(now), source, DimDynamic.DYNAMIC)
        return symbol, environment.create_symfloatnode(symbol, hint=float(now), source=source)

    def is_of_sizes(self, number: Any) -> bool:
        """Whether it follows from the sizes of the inputs alone."""
        return bool(number.node.expr.free_symbols <= self._sizes.keys())

    def fix_if_tangled(self, sizes: Iterable[Any]) -> None:
        """Windows with padding nest divisions, and torch then takes seconds over each reshape. To
        capture again for another size of image is far quicker."""
        for formula in (size.node.expr for size in sizes if isinstance(size, torch.SymInt)):
            for symbol in _tangled(formula):
                int(self._sizes.get(symbol, 0))  # torch notes what is asked

    def is_true(self, relation: Any) -> bool:
        """In the call being captured. The capture serves only calls with the same answer."""
        return bool(self.environment.evaluate_expr(relation))

    def settle(self, sizes: Iterable[Any]) -> None:
        """Ends the capture. A sharded size that it divides is fixed, or no cut would survive."""
        self._match_factors()
        formulas = {size.node.expr for size in sizes if isinstance(size, torch.SymInt)}
        divided = {s for f in formulas for part in f.atoms(*_DIVISIONS) for s in part.free_symbols}
        for size, _ in self._sharded:
            if not divided.isdisjoint(size.node.expr.free_symbols):
                int(size)
        guards = [guard.expr for guard in self.environment.guards]
        guards += [
            sympy.Eq(*pair, evaluate=False) for pair in self.environment.replacements.items()
        ]
        made, self._all = set(self._made), [*self._made, *self._read]
        self._assumed = [guard for guard in guards if guard.free_symbols <= set(self._all)]
        self._assumed_of_first = cache(self._assumed_of)
        self._predictors = self._settle_reads()
        self._divisors: dict[sympy.Symbol, int] = {}
        for size, ranks in self._sharded:
            if (formula := size.node.expr) in made:
                self._divisors[formula] = math.lcm(self._divisors.get(formula, 1), ranks)

    def _match_factors(self) -> None:
        """Where a * b == c * d, as for flattened logits and targets, assumes a == c and b == d if
        they are so now. Otherwise the two would not be known to be cut alike."""
        for guard in [g.expr for g in self.environment.guards if isinstance(g.expr, sympy.Eq)]:
            zero = self.environment.replace(guard.lhs - guard.rhs)
            names = [name for name in self._sizes if name in zero.free_symbols]
            pairs = list(zip(names[len(names) // 2 :], names, strict=False))
            sizes = [(self._sizes[later], self._sizes[earlier]) for later, earlier in pairs]
            is_so_now = all(a.node.hint == b.node.hint for a, b in sizes)
            if len(names) > 2 and is_so_now and sympy.expand(zero.xreplace(dict(pairs))) == 0:
                for later, earlier in sizes:
                    bool(later == earlier)  # torch notes what is tested

    def _settle_reads(self) -> dict[sympy.Symbol, int]:
        """Where torch wrote a symbol as one that is read later, returns the former's place."""
        predictors: dict[sympy.Symbol, int] = {}
        for place, symbol in enumerate(self._all):
            formula = self.environment.replace(symbol)
            for later in formula.free_symbols.intersection(self._read) - {*self._all[: place + 1]}:
                if formula != later:
                    raise CaptureError(f"{self._read[later][1]} reads a number that ties sizes")
                predictors.setdefault(later, place)
        for symbol, (now, line) in self._read.items():
            # The next call would hardly read the same fraction.
            if now % 1 and any(_fixed_by(guard) == symbol for guard in self._assumed):
                raise CaptureError(
                    f"{line} reads a float, which later code cannot take as a symbol"
                )
        return predictors

    def padded(self, numbers: Numbers) -> list[float]:
        """With a likely value for each that has yet to be read."""
        padded = list(numbers)
        for symbol in self._all[len(numbers) :]:
            place = self._predictors.get(symbol)
            padded.append(self._read[symbol][0] if place is None else padded[place])
        return padded

    def _assumed_of(self, count: int) -> tuple[list[Any], Callable[..., list[Any]]]:
        known = set(self._all[:count])
        guards = [guard for guard in self._assumed if guard.free_symbols <= known]
        return guards, self.compiled(guards)

    def broken(self, numbers: Numbers) -> Broken | None:
        """What the capture assumed that these numbers do not satisfy. The last may be missing."""
        guards, test = self._assumed_of_first(len(numbers))
        try:
            answers = test(*self.padded(numbers))
        except (ArithmeticError, ValueError) as error:
            return Broken(f"its sizes and numbers now give {error!r}")
        if all(answers):
            return None
        failed = [guard for guard, answer in zip(guards, answers, strict=True) if not answer]
        fixed = next((x for x in failed if _fixed_by(x) is not None and x.lhs.is_Symbol), None)
        guard, pairs = failed[0] if fixed is None else fixed, zip(self._all, numbers, strict=False)
        now = ", ".join(f"{name} is {n}" for name, n in pairs if name in guard.free_symbols)
        text = f"it assumed that {PythonPrinter().doprint(guard)} of its sizes and numbers"
        place = () if fixed is None else (self._all.index(fixed.lhs), fixed.rhs)
        return Broken(f"{text}, and {now}", *place)

    def even_shares(
        self, numbers: Numbers, microbatches: int, ranks: int
    ) -> tuple[tuple[sympy.Symbol, int], ...]:
        """The sizes that their ranks divide, each with that divisor.

        A batch is also divided by its microbatches, and by as many of the job's ranks as may share
        one. Every microbatch then has the same shape, so one launch serves them all.
        """
        now = dict(zip(self._made, numbers, strict=False))
        even = {size: count for size, count in self._divisors.items() if not now[size] % count}
        for size in (x.node.expr for x in self._first_sizes if microbatches > 1):
            if size in now and not now[size] % microbatches:
                shares = microbatches * math.gcd(int(now[size]) // microbatches, ranks)
                even[size] = math.lcm(even.get(size, 1), shares)
        return tuple(even.items())

    def compiled(self, formulas: Sequence[Any]) -> Callable[..., list[Any]]:
        """A function from the numbers to the formulas' values. The text is all torch's own."""
        if (key := tuple(formulas)) not in self._functions:
            printed = ", ".join(map(PythonPrinter().doprint, formulas))
            text = f"lambda {', '.join(map(str, self._all))}: [{printed}]"
            self._functions[key] = eval(text, dict(SYMPY_INTERP))
        return self._functions[key]


@lru_cache(maxsize=1 << 10)
def _tangled(formula: Any) -> tuple[sympy.Symbol, ...]:
    divisions = formula.atoms(*_DIVISIONS)
    symbols = {symbol for division in divisions for symbol in division.free_symbols}
    is_tangled = len(divisions) > _MOST_DIVISIONS and formula.has(Mod, PythonMod)
    return tuple(sorted(symbols, key=str)) if is_tangled else ()


def _fixed_by(guard: Any) -> sympy.Symbol | None:
    is_equation = isinstance(guard, sympy.Eq) and len(guard.free_symbols) == 1
    return next(iter(guard.free_symbols)) if is_equation else None


class Extents:
    """A capture's sizes in the IR's terms. One that 4 ranks share evenly is written 4 * n."""

    def __init__(self, symbols: Symbols, even_shares: Mapping[sympy.Symbol, int]) -> None:
        self.symbols = symbols
        self._even_shares = even_shares
        self._names: dict[Any, str] = {}
        self._extents: dict[Any, Extent] = {}
        self._evaluate: Callable[..., list[Any]] | None = None

    def of(self, size: Any) -> Extent:
        if not isinstance(size, torch.SymInt):
            return int(size)
        if (formula := size.node.expr) not in self._extents:
            self._extents[formula] = self._translated(formula)
        return self._extents[formula]

    def known(self, numbers: Numbers) -> KnownSizes:
        self._evaluate = self._evaluate or self.symbols.compiled(list(self._names))
        return tuple(zip(self._names.values(), map(int, self._evaluate(*numbers)), strict=True))

    def _translated(self, formula: Any) -> Extent:
        if formula.is_Integer:
            return int(formula)
        if count := self._even_shares.get(formula):
            return count * self._named(FloorDiv(formula, count))
        is_power = formula.is_Pow and formula.exp.is_Integer and formula.exp > 0
        is_polynomial = formula.is_Add or formula.is_Mul or is_power
        if not all(part.is_integer for part in formula.args):
            return self._named(formula)
        if not is_polynomial and not isinstance(formula, _DIVISIONS):
            return self._named(formula)
        parts = list(map(self._translated, formula.args))
        if is_polynomial:
            factors = parts[:1] * int(formula.exp) if is_power else parts
            return sum(parts) if formula.is_Add else extent.product(factors)
        quotient = extent.floor_div(*parts)
        return quotient if isinstance(formula, FloorDiv) else parts[0] - quotient * parts[1]

    def _named(self, formula: Any) -> Extent:
        """A symbol of the IR's, whose value the host works out."""
        if formula not in self._names:
            self._names[formula], self._evaluate = f"i{len(self._names)}", None
        return extent.symbol(self._names[formula])
