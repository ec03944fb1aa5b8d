"""Chooses what part of each call is replayed as CUDA graphs.

Sizes that come again get one graph for the whole call. Where some change in every call, as a KV
cache's length does, or a step needs the host, each run of the other steps is a graph of its own:

    [norm, products, rotation]  cat, attention  [product]  all-reduce  [norm, MLP]  all-reduce
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

import torch

from shardfuse.cache import Cache
from shardfuse.ir import ops
from shardfuse.ir.extent import Sizes, symbols_of
from shardfuse.ir.graph.tensor_view import operands
from shardfuse.ir.graph.values import Expr
from shardfuse.ir.ops.attrs import ProductAttrs, SeedAttrs
from shardfuse.multidevice.decomposition.attention_dropout import draws_by_shard
from shardfuse.multidevice.global_plan import GlobalPlan
from shardfuse.multidevice.host.binding import Binding
from shardfuse.multidevice.host.emit import EmittedProgram, function_source
from shardfuse.multidevice.host.host_ir import CountRows, Free, Step, allocated_by
from shardfuse.runtime.cuda.graph import GraphedProgram, callers_own
from shardfuse.runtime.kernels.kernel import Run
from shardfuse.runtime.library.calls import reads_on_host
from shardfuse.runtime.scheduling.steps import Alloc, Launch, LibraryCall
from shardfuse.runtime.torch_types import TORCH_DTYPES

# Whole graphs, and ways of cutting a program, that are kept. Each holds its own memory.
MAX_GRAPHS = 8
_FEWEST_LAUNCHES = 2


@dataclass(frozen=True)
class _Pieces:
    """`code` is of a function that takes the program's inputs, then the graphs."""

    code: CodeType
    graphs: list[GraphedProgram]


class Graphs:
    """Those of one Fusion. What decides on a whole graph is the same on every rank."""

    def __init__(self, updated: Sequence[int]) -> None:
        self._updated = updated
        self._wholes: Cache[Hashable, GraphedProgram] = Cache(MAX_GRAPHS)
        self._pieces: Cache[Hashable, _Pieces] = Cache(MAX_GRAPHS)
        self._previous: Sizes = {}

    def around(self, run: Run, plan: GlobalPlan, program: EmittedProgram, at: Binding) -> Run:
        """`run` is what `program` has just been bound to."""
        capture, device, sizes = at.backend.capture, at.backend.device, at.sizes
        assert capture is not None
        namespace: dict[str, Any] = run.__globals__
        symbols_read = program.symbols_read()
        may_be_whole = not _any_needs_host(plan, device)

        def whole() -> GraphedProgram:
            return GraphedProgram(run, device, capture, self._updated)

        def in_pieces(changed: frozenset[str], inputs: Sequence[object]) -> list[torch.Tensor]:
            def cut() -> _Pieces:
                replayable = _replayable_steps(program.program.steps, device, changed, symbols_read)
                return _cut(program, replayable, dict(namespace), at)

            kept = frozenset(size for size in sizes.items() if size[0] not in changed)
            pieces = self._pieces.refresh((program, device, kept), cut)
            made: list[torch.Tensor] = FunctionType(pieces.code, namespace)(*inputs, *pieces.graphs)
            return made

        def graphed(*inputs: object) -> list[torch.Tensor]:
            previous, self._previous = self._previous, sizes
            if run in self._wholes:
                return list(map(callers_own, self._wholes.refresh(run, whole)(*inputs)))
            if may_be_whole:
                self._wholes.refresh(run, whole).note(inputs)
            changed = frozenset(name for name, n in sizes.items() if previous.get(name, n) != n)
            if may_be_whole and not changed:
                return run(*inputs)
            return list(map(callers_own, in_pieces(changed, inputs)))

        return graphed


@lru_cache(maxsize=MAX_GRAPHS)
def _any_needs_host(plan: GlobalPlan, device: torch.device) -> bool:
    return any(_needs_host(expr, device) for expr in plan.segmented.fusion.exprs())


def _needs_host(expr: Expr, device: torch.device) -> bool:
    """A graph cannot hold it: it may read a tensor on the host, or draw by a seed from there."""
    given = operands(expr)
    if expr.op is ops.SEED:
        return expr.attrs_as(SeedAttrs).number != 0
    if expr.op is ops.TORCH or draws_by_shard(expr):
        return True
    widens = isinstance(expr.attrs, ProductAttrs) and expr.attrs.widens
    is_library = expr.op.kind is ops.OpKind.LIBRARY and bool(given)
    return is_library and reads_on_host(expr.op, TORCH_DTYPES[given[0].data_type], device, widens)


def _replayable_steps(
    steps: Sequence[Step],
    device: torch.device,
    changed: frozenset[str],
    symbols_read: Callable[[int], set[str]],
) -> list[bool]:
    """For each, whether it does the same in the next call. Collectives stay outside, as ranks may
    cut their programs differently, and NCCL wants all or none of them to capture one."""
    replayable, has_row_counts = [], False
    for place, step in enumerate(steps):
        has_row_counts |= isinstance(step, CountRows)
        if has_row_counts or not isinstance(step, Alloc | Launch | LibraryCall):
            replayable.append(isinstance(step, Free))
            continue
        shaped_by = (name for x in step.buffers for n in x.extents for name in symbols_of(n))
        takes_scalars = isinstance(step, Launch) and bool(step.kernel.nest.parameters)
        calls_host = isinstance(step, LibraryCall) and _needs_host(step.expr, device)
        needs_host = takes_scalars or calls_host
        replayable.append(not needs_host and changed.isdisjoint([*shaped_by, *symbols_read(place)]))
    for place in reversed(range(len(steps) - 1)):  # memory goes with the kernel that fills it
        if isinstance(steps[place], Alloc):
            replayable[place] &= replayable[place + 1]
    return replayable


def _cut(
    program: EmittedProgram, replayable: Sequence[bool], namespace: dict[str, Any], at: Binding
) -> _Pieces:
    capture, device = at.backend.capture, at.backend.device
    assert capture is not None
    body: list[str] = []
    graphs: dict[str, GraphedProgram] = {}
    for is_replayable, group in itertools.groupby(range(len(replayable)), replayable.__getitem__):
        places = list(group)
        steps = [program.program.steps[place] for place in places]
        launches = sum(isinstance(step, Launch | LibraryCall) for step in steps)
        if not is_replayable or launches < _FEWEST_LAUNCHES:
            body += [program.statements[place] for place in places]
            continue
        given, made, freed = _crossing(steps)
        inside = [
            program.statements[place] if not isinstance(step, Free) else _deleting(step, freed)
            for place, step in zip(places, steps, strict=True)
        ]
        name = f"piece{len(graphs)}"
        exec(function_source(name, given, [*inside, f"return [{', '.join(made)}]"]), namespace)
        written = {x.name for step in steps if isinstance(step, Launch) for x in step.written}
        updated = [place for place, buffer in enumerate(given) if buffer in written]
        graphs[name] = GraphedProgram(namespace[name], device, capture, updated)
        body.append(f"[{', '.join(made)}] = {name}({', '.join(given)})")
        body += [f"del {buffer}" for buffer in freed]
    exec(program.source_of("run_in_pieces", body, list(graphs)), namespace)
    return _Pieces(namespace["run_in_pieces"].__code__, list(graphs.values()))


def _crossing(steps: Sequence[Step]) -> tuple[list[str], list[str], list[str]]:
    """The buffers that these steps are given, those that they leave, and earlier ones they free."""
    given: dict[str, None] = {}
    made: dict[str, None] = {}
    freed = []
    for step in steps:
        names = [buffer.name for buffer in step.buffers]
        if isinstance(step, Free):
            freed += [name for name in names if made.pop(name, True)]
            continue
        made |= dict.fromkeys(x.name for x in allocated_by(step))
        given |= dict.fromkeys(name for name in names if name not in made)
    return list(given), list(made), freed


def _deleting(step: Free, outside: Sequence[str]) -> str:
    return f"del [{', '.join(x.name for x in step.buffers if x.name not in outside)}]"
