"""Simplifies a Fusion's extents with what one call's sizes reveal. Sizes stay symbolic."""

import math
from collections.abc import Iterable
from functools import cache

from shardfuse.ir.extent import (
    FUNCTIONS,
    Extent,
    Function,
    Requirement,
    Sizes,
    floor_div,
    substitute,
    symbol,
    symbols_of,
)
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import layout_of
from shardfuse.ir.graph.tensor_view import tensors
from shardfuse.ir.tiling import ways
from shardfuse.ir.transforms.rewrite import copy_fusion


def concretize(fusion: Fusion, sizes: Sizes) -> tuple[Fusion, list[Requirement]]:
    """Returns the simpler Fusion, and the guards under which it serves other sizes too.

    Symbols that must be equal become one, each min and max (a slice's clamp) is settled, and an
    input's sharded axis shows it if it divides evenly. `sizes` must meet the Fusion's requirements.
    """
    guards: dict[Requirement, None] = {}

    def settle(smaller: bool) -> Function:
        def choose(first: Extent, second: Extent) -> Extent:
            low, high = first, second
            if not Requirement(low, high, equal=False).holds(sizes):
                low, high = high, low
            guards[Requirement(low, high, equal=False)] = None
            return low if smaller else high

        return choose

    functions = {**FUNCTIONS, "min": settle(smaller=True), "max": settle(smaller=False)}
    solved: dict[str, Extent] = {}
    for requirement in fusion.requirements:
        if requirement.equal:
            zero = substitute(requirement.left - requirement.right, solved, functions)
            solved = _eliminate_one_symbol(zero, solved)
    even = _even_shards(fusion, solved, sizes)
    guards |= dict.fromkeys(Requirement(symbol(name), even[name], equal=True) for name in even)

    @cache
    def resize(extent: Extent) -> Extent:
        return substitute(substitute(extent, solved, functions), even)

    concrete = copy_fusion(fusion, resize)
    # It may be saved and run without the original, so it states what it needs in its own terms.
    needs = {
        Requirement(resize(r.left), resize(r.right), r.equal): s
        for r, s in fusion.requirements.items()
    }
    for name in (value.name for value in fusion.inputs() if value.name in solved):
        needs[Requirement(symbol(name), resize(symbol(name)), equal=True)] = f"{name} and its size"
    concrete.requirements = {}
    concrete.require(needs | dict.fromkeys(guards, "a size that this plan was made for"))
    return concrete, list(guards)


def _eliminate_one_symbol(zero: Extent, solved: dict[str, Extent]) -> dict[str, Extent]:
    for name in _newest_first(symbols_of(zero)):
        for value in (symbol(name) - zero, symbol(name) + zero):
            if name not in symbols_of(value):
                earlier = {key: substitute(old, {name: value}) for key, old in solved.items()}
                return {**earlier, name: value}
    return solved


def _even_shards(fusion: Fusion, solved: dict[str, Extent], sizes: Sizes) -> dict[str, Extent]:
    """Rewrites n as d * (n / d) for each dynamic input axis that d ranks share evenly."""
    divisors: dict[str, int] = {}
    for tensor in tensors(fusion.inputs()):
        if tensor.mesh is not None:
            for extent, levels in zip(tensor.extents, layout_of(tensor).axes, strict=True):
                if (name := str(substitute(extent, solved))).isidentifier():
                    divisors[name] = math.lcm(divisors.get(name, 1), ways(levels))
    even = ((name, d) for name, d in divisors.items() if d > 1 and sizes[name] % d == 0)
    return {name: floor_div(symbol(name), count) * count for name, count in even}


def _newest_first(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (len(name), name), reverse=True)
