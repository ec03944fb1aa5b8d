"""Loops. Each Expr of a loop's body is recorded once, with the loop's index in its layouts.

A body has one or more tasks, and a loop lists the order in which they take their steps:

    a plain loop       A0 A1 A2
    one step ahead     A0 A1 B0 A2 B1 B2

Every task takes every step, and for one step the tasks run in the order of their numbers. What a
task makes has a value for each step, which later tasks read, in any loop with the same index. Only
`next` and `join_step` have results that outlast their loop.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from shardfuse.ir.extent import Symbolic, symbol


@dataclass(frozen=True, eq=False)
class Loop:
    index: str
    order: tuple[tuple[int, int], ...]  # of (task, step)
    # Whether its steps are microbatches, each of which gathers the weights for itself.
    is_pipeline: bool = False

    @staticmethod
    def over(index: str, steps: Iterable[int]) -> Loop:
        return Loop(index, tuple((0, step) for step in steps))

    @property
    def step(self) -> Symbolic:
        return symbol(self.index)

    @cached_property
    def steps(self) -> list[int]:
        return [step for task, step in self.order if task == self.order[0][0]]


class Task(NamedTuple):
    loop: Loop
    number: int = 0


# The tasks that an Expr is in, outermost first. The Exprs of one task are recorded side by side.
Scope = tuple[Task, ...]


def index_name(number: int) -> str:
    return f"t{number}"


# Attention's rings never lie inside one another, and sharing an index lets them share kernels.
RING_INDEX = index_name(0)


def loop_at(scope: Scope, depth: int) -> Loop | None:
    return scope[depth].loop if len(scope) > depth else None


def indices_of(scope: Scope) -> tuple[str, ...]:
    return tuple(task.loop.index for task in scope)
