"""The sizes and floats that may change between calls, and what a capture assumed about them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch

from shardfuse.frontend.pytorch.torch_symbolic import (
    SYMPY_INTERP,
    ConstantSource,
    DimDynamic,
    FloorDiv,
    Mod,
    PythonMod,
    PythonPrinter,
    ShapeEnv,
)
from shardfuse.ir import extent
from shardfuse.ir.extent import Extent
from shardfuse.multidevice.execution.arguments import KnownSizes

# A value for each symbol, in the order that they were made.
Numbers = Sequence[float]
_DIVISIONS = (FloorDiv, Mod, PythonMod)


class Symbols:
    def __init__(self) -> None:
        self.environment = ShapeEnv(
            allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False
        )
        self._made: list[sympy.Symbol] = []
        self._sizes: dict[sympy.Symbol, Any] = {}
        self._sharded: list[tuple[Any, int]] = []

    def size(self, now: int, ranks: int) -> Any:
        """A SymInt for an axis that this many ranks share."""
        source = ConstantSource(f"size{len(self._made)}")
        self._made.append(self.environment.create_symbol(now, source, DimDynamic.DYNAMIC))
        size = self.environment.create_symintnode(self._made[-1], hint=now, source=source)
        self._sizes[self._made[-1]] = size
        self._sharded += [(size, ranks)] * (ranks > 1)
        return size

    def number(self, now: float) -> Any:
        source, environment = ConstantSource(f"number{len(self._made)}"), self.environment
        self._made.append(environment.create_unspecified_symbol(now, source, DimDynamic.DYNAMIC))
        return environment.create_symfloatnode(self._made[-1], hint=now, source=source)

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
        made = set(self._made)
        self._assumed = [guard for guard in guards if guard.free_symbols <= made]
        self._guards = self.compiled(self._assumed)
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

    def broken(self, numbers: Numbers) -> str | None:
        """Says what the capture assumed that these numbers do not satisfy."""
        try:
            answers = self._guards(*numbers)
        except (ArithmeticError, ValueError) as error:
            return f"its sizes and floats now give {error!r}"
        if all(answers):
            return None
        guard = self._assumed[list(map(bool, answers)).index(False)]
        pairs = zip(self._made, numbers, strict=True)
        now = ", ".join(f"{name} is {n}" for name, n in pairs if name in guard.free_symbols)
        return (
            f"it assumed that {PythonPrinter().doprint(guard)} of its sizes and floats, and {now}"
        )

    def even_shares(self, numbers: Numbers) -> tuple[tuple[sympy.Symbol, int], ...]:
        """The sizes that their ranks divide, each with that divisor."""
        now = dict(zip(self._made, numbers, strict=True))
        return tuple(
            (size, count) for size, count in self._divisors.items() if not now[size] % count
        )

    def compiled(self, formulas: Sequence[Any]) -> Callable[..., list[Any]]:
        """A function from the numbers to the formulas' values. The text is all torch's own."""
        printed = ", ".join(map(PythonPrinter().doprint, formulas))
        function: Callable[..., list[Any]] = eval(
            f"lambda {', '.join(map(str, self._made))}: [{printed}]", dict(SYMPY_INTERP)
        )
        return function


class Extents:
    """A capture's sizes in the IR's terms. One that 4 ranks share evenly is written 4 * n."""

    def __init__(self, symbols: Symbols, even_shares: Mapping[sympy.Symbol, int]) -> None:
        self.symbols = symbols
        self._even_shares = even_shares
        self._names: dict[Any, str] = {}
        self._evaluate: Callable[..., list[Any]] | None = None

    def of(self, size: Any) -> Extent:
        return self._translated(size.node.expr) if isinstance(size, torch.SymInt) else int(size)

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
