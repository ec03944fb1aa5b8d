"""A captured program: ATen ops with no mutation, over values whose sizes may be symbolic."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch

from shardfuse.errors import ShardfuseError

# The Recording that this thread is inside.
RECORDING: ContextVar[Any] = ContextVar("recording", default=None)
_CHEAP = ("_to_copy", "_unsafe_view", "empty_like", "require", "one_hot")
_SAME_VALUES = ("view", "_unsafe_view", "_to_copy")


class CaptureError(ShardfuseError):
    """A function does something that cannot be recorded as a fixed program."""


@dataclass(eq=False, slots=True)
class Value:
    shape: tuple[Any, ...]  # of ints and SymInts
    dtype: torch.dtype


@dataclass(frozen=True)
class Given:
    """A result that is the argument at this leaf itself."""

    leaf: int


@dataclass(eq=False, slots=True)
class Node:
    """`op` is an ATen overload, or the name of one of our own rules. It is never changed."""

    op: Any
    arguments: tuple[Any, ...]
    named: dict[str, Any]
    results: tuple[Value | None, ...]
    source: str
    # It runs for what it may raise or do, and its one result says that it went well.
    is_effect: bool = False
    # For a random op that may run again: what it draws from, instead of a new seed.
    seed: tuple[Value, ...] = ()
    operands: list[Value] = field(init=False, repr=False)
    name: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.name, self.operands = name_of(self.op), []
        for given in (*self.arguments, *self.named.values(), *self.seed):
            if type(given) is Value:
                self.operands.append(given)
            elif isinstance(given, (list, tuple)):
                self.operands += [item for item in given if type(item) is Value]

    @property
    def is_view(self) -> bool:
        return self.op == "constrain" or getattr(self.op, "is_view", False)

    @property
    def is_random(self) -> bool:
        """Whether it would give other results if it ran again."""
        return self.name in ("seed", "rng_state") or (_is_seeded(self.op) and not self.seed)

    @property
    def is_cheap(self) -> bool:
        """Whether running it again, inside a kernel, costs less than keeping its result."""
        is_made = not self.operands or self.name in _CHEAP
        return not self.is_random and (self.is_view or is_pointwise(self.op) or is_made)


@cache
def name_of(op: Any) -> str:
    """The key of its rule: `add` for every overload of aten.add, but `prims.add` and `mine.add`."""
    return op if isinstance(op, str) else str(op.overloadpacket).removeprefix("aten.")


@cache
def is_pointwise(op: Any) -> bool:
    return torch.Tag.pointwise in getattr(op, "tags", ())


@cache
def _is_seeded(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


def copied(node: Node, copies: dict[Value, Value]) -> Node:
    """The same op on the copies of its operands, where they have any. Its results join those."""

    def own(given: Any) -> Any:
        if type(given) in (list, tuple):
            return type(given)(map(own, given))
        return copies.get(given, given) if isinstance(given, Value) else given

    copies.update({value: replace(value) for value in node.results if value})
    named = {key: own(argument) for key, argument in node.named.items()}
    return replace(node, arguments=own(node.arguments), named=named, results=own(node.results))


def needed(nodes: Sequence[Node], results: Iterable[Value], given: Collection[Value]) -> list[Node]:
    """Those that lead from the given values to the results or to an effect, in order."""
    wanted, found = set(results).difference(given), []
    for node in reversed(nodes):
        if node.is_effect or not wanted.isdisjoint(node.results):
            wanted.update(value for value in node.operands if value not in given)
            found.append(node)
    return found[::-1]


def rematerialize(
    backward: Sequence[Node], forward: Sequence[Node], given: Collection[Value]
) -> list[Node]:
    """Each forward node comes just before its first reader, so its result is not held for long."""
    makers = {value: n for n, node in enumerate(forward) for value in node.results}
    left, ordered = dict(enumerate(forward)), []
    for node in backward:
        recomputed, pending = {}, [*node.operands]
        for value in pending:
            if value not in given and (place := makers.get(value)) in left:
                recomputed[place] = maker = left.pop(place)
                pending += maker.operands
        ordered += [*(recomputed[place] for place in sorted(recomputed)), node]
    return [*ordered, *(node for node in left.values() if not node.is_effect)]


def operands_of(nodes: Iterable[Node]) -> list[Value]:
    return [value for node in nodes for value in node.operands]


def worth_saving(
    forward: Sequence[Node],
    read_later: Iterable[Value],
    unchanged: Iterable[Value],
    made_once: Collection[Value],
) -> list[Value]:
    """What a later program, such as the backward, needs and cannot cheaply make again."""
    wanted = set(read_later)
    expanded = {node.results[0] for node in forward if node.name == "expand"}
    # What is repeated, as grouped heads are, is smaller than its copy, or than a cast of that.
    repeats: set[Value | None] = set()
    for node in forward:
        sources = expanded if node.name == "clone" else repeats if node.name in _SAME_VALUES else ()
        if sources and node.arguments[0] in sources:
            repeats.update(node.results)
    for node in reversed(forward):
        is_view = node.is_view or node.name == "_unsafe_view"
        if not wanted.isdisjoint(node.results) and (is_view or node.results[0] in repeats):
            wanted.update(node.operands)
    at_hand = set(unchanged)
    saved: dict[Value, None] = {}
    for node in forward:
        results = [value for value in node.results if value is not None]
        is_cheap = node.is_cheap and not any(value in made_once for value in results)
        if not (is_cheap and at_hand.issuperset(node.operands)):
            results = [value for value in results if value in wanted]
            saved.update(dict.fromkeys(results))
        at_hand.update(results)
    return list(saved)
