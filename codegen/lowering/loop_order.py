"""Orders a nest's loops along memory, and joins those that every access walks as one."""

from collections.abc import Sequence

from shardfuse.codegen.lowering.indexing import stride_along
from shardfuse.codegen.lowering.nest import (
    Load,
    Loop,
    LoopNest,
    Parameter,
    Position,
    Search,
    Store,
    reachable,
    roots_of,
)
from shardfuse.ir.extent import Extent, substitute, symbol, symbols_of


def arrange_loops(
    rows: Sequence[Loop], reduced: Sequence[Loop], stores: Sequence[Store]
) -> LoopNest:
    values = reachable(roots_of(stores), lambda value: False)
    positions = [value for value in values if isinstance(value, Position)]
    loops = [*rows, *reduced]
    # The fullest access sets the order. In a reduction, that is mostly a read.
    reads = [value.position for value in values if isinstance(value, Load) and reduced]
    guide = max(
        [*reads, *(store.position for store in stores)],
        key=lambda position: sum(loop.variable in symbols_of(position.formula) for loop in loops),
    )
    chain = _memory_order(guide.formula, loops)
    has_sums = any(store.is_sum for store in stores)
    along_rows = not reduced or (bool(chain) and chain[-1] in rows and not has_sums)
    ordered = [loop for loop in loops if loop not in chain] + chain
    kept = _joined([loop for loop in ordered if loop in rows], positions)
    combined = _joined([loop for loop in ordered if loop in reduced], positions)
    if along_rows and not kept:
        kept = (Loop("j", 1),)
    read = (value.pointer for value in values if isinstance(value, Load | Search))
    pointers = dict.fromkeys([*read, *(store.pointer for store in stores)])
    parameters = (value for value in values if isinstance(value, Parameter))
    vector = (kept if along_rows else combined)[-1]
    return LoopNest(kept, combined, vector, tuple(stores), tuple(pointers), tuple(parameters))


def _memory_order(offset: Extent, loops: Sequence[Loop]) -> list[Loop]:
    """The loops that tile memory densely, up from the one of stride 1; outermost first."""
    chain: list[Loop] = []
    stride: Extent = 1
    while True:
        rest = (loop for loop in reversed(loops) if loop not in chain)
        found = next((loop for loop in rest if stride_along(offset, loop.variable) == stride), None)
        if found is None:
            return chain
        chain.insert(0, found)
        stride = stride * found.size


def _joined(loops: Sequence[Loop], positions: Sequence[Position]) -> tuple[Loop, ...]:
    """Rewrites the positions for the loops that it returns."""
    joined: list[Loop] = []
    for inner in loops:
        if joined and all(_walks_as_one(p.formula, joined[-1], inner) for p in positions):
            outer = joined.pop()
            for position in positions:
                position.formula = substitute(position.formula, {outer.variable: 0})
            joined.append(Loop(inner.variable, outer.size * inner.size))
        else:
            joined.append(inner)
    return tuple(joined)


def _walks_as_one(formula: Extent, outer: Loop, inner: Loop) -> bool:
    flat = symbol(outer.variable) * inner.size + symbol(inner.variable)
    return formula == substitute(formula, {outer.variable: 0, inner.variable: flat})
