"""Gathers each stored weight one matrix product ahead of its use, and again if it is used later.

    gather(w0) gather(w1) mm0  gather(w2) mm1  mm2  ...  mm2' gather(w0) mm1'  mm0'

A layer, here, is the uses of gathered inputs up to and including the next library call. Each
task of a pipeline gathers for itself, and any other loop finds its weights gathered.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardfuse.ir import ops
from shardfuse.ir.assignment import is_resharding
from shardfuse.ir.graph.builder import Builder
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import layout_of, set_layout
from shardfuse.ir.graph.loops import Scope
from shardfuse.ir.graph.tensor_view import TensorView, operands, results
from shardfuse.ir.graph.values import Expr, Val, outermost_runs
from shardfuse.ir.mesh import DeviceMesh
from shardfuse.ir.transforms.rewrite import copy_values

Place = tuple[DeviceMesh | None, Scope]
Layer = tuple[Place, int]
# A gathered tensor, and the first of the neighbouring layers that share this copy of it.
Copy = tuple[TensorView, Layer]


def prefetch(fusion: Fusion, placed: set[str]) -> Fusion:
    """Takes a decomposed Fusion. Adds the gathered tensors' names to `placed`."""
    roots = _gathered(fusion)
    runs = _runs(fusion.exprs())
    if not roots or (schedule := _schedule(runs, roots)) is None:
        return fusion
    new, values = copy_values(fusion)
    made: dict[tuple[TensorView, Copy], TensorView] = {}

    # A weight that is cast before it is gathered is cast no sooner than that.
    sources = (operands(root.producer)[0] for root in set(roots.values()) if root.producer)
    casts = {source: source.producer for source in sources if source.producer}
    waiting, has_tasks = dict(casts), any(map(_task_of, fusion.exprs()))

    def copied(value: Val) -> Val:
        if isinstance(value, TensorView) and (cast := waiting.pop(value, None)) is not None:
            new.append_like(cast, [values[cast.inputs[0]]], [values[value]])
        return values[value]

    def again(tensor: TensorView, copy: Copy) -> TensorView:
        """A gathered tensor, or a view of one, as made from this copy."""
        if (tensor, copy) not in made:
            expr = tensor.producer
            assert expr is not None
            (source,) = operands(expr)
            given = again(source, copy) if source in roots else copied(source)
            made[tensor, copy] = result = new.new_tensor(tensor.data_type, tensor.extents)
            set_layout(result, layout_of(tensor))
            Builder(new, expr.source, copy[1][0][1]).like(expr, [given], [result])
        return made[tensor, copy]

    def read(value: Val, expr: Expr) -> Val:
        if isinstance(value, TensorView) and value in roots:
            return again(value, schedule.reads[expr][roots[value]])
        return copied(value)

    for run in runs:
        for copy in schedule.gathers_before.get(run[0], ()):
            again(copy[0], copy)
        if has_tasks:  # a cast must not be put off until a task, which would repeat it
            copied(run[0].outputs[0])
        kept = [e for e in run if e.outputs[0] not in roots and e.outputs[0] not in casts]
        for expr, inputs in [(e, [read(value, e) for value in e.inputs]) for e in kept]:
            new.append_like(expr, inputs, (values[value] for value in expr.outputs))
    placed.update(result.name for (tensor, copy), result in made.items() if tensor is copy[0])
    return new


class _Schedule(NamedTuple):
    reads: Mapping[Expr, Mapping[TensorView, Copy]]
    gathers_before: Mapping[Expr, Sequence[Copy]]


def _task_of(expr: Expr) -> Scope:
    return expr.scope[:1] if expr.scope and expr.scope[0].loop.is_pipeline else ()


def _runs(exprs: Sequence[Expr]) -> list[list[Expr]]:
    """No gather goes inside one of these."""
    tasks = itertools.groupby(exprs, _task_of)
    return [run for task, own in tasks for run in outermost_runs(own, len(task))]


def _schedule(
    runs: Sequence[Sequence[Expr]], roots: Mapping[TensorView, TensorView]
) -> _Schedule | None:
    """None unless there are two layers and two weights, so that something can go ahead."""
    calls: Counter[Place] = Counter()
    latest: dict[TensorView, tuple[Layer, int]] = {}
    reads: dict[Expr, dict[TensorView, Copy]] = defaultdict(dict)
    gathers: dict[Layer, list[Copy]] = defaultdict(list)
    # The layers whose gathers go before each Expr.
    starts: dict[Expr, list[Layer]] = defaultdict(list)
    openings: dict[Scope, Expr] = {(): runs[0][0]}
    for opening, expr in ((run[0], expr) for run in runs for expr in run):
        openings.setdefault(task := _task_of(expr), opening)
        if expr.outputs[0] in roots or not roots.keys() & expr.inputs:
            continue
        place = next(x.mesh for x in operands(expr) if x in roots), task
        layer = (place, number := calls[place])
        if number == 0 and layer not in gathers:
            starts[openings[task]].append(layer)
        for root in (roots[x] for x in operands(expr) if x in roots):
            first, last = latest.get(root, (layer, -2))
            if first[0] != place or number - last > 1:
                gathers[first := layer].append((root, layer))
            latest[root], reads[expr][root] = (first, number), (root, first)
        if expr.op.kind is ops.OpKind.LIBRARY:
            calls[place] += 1
            starts[opening].append((place, number + 1))
    if max(calls.values(), default=0) < 2 or len(latest) < 2:
        return None
    before = {expr: [copy for layer in starts[expr] for copy in gathers[layer]] for expr in starts}
    return _Schedule(reads, before)


def _gathered(fusion: Fusion) -> dict[TensorView, TensorView]:
    """The all-gathers of inputs, and their views and casts, each with its all-gather's result."""
    roots: dict[TensorView, TensorView] = {}
    outputs = set(fusion.outputs())
    for expr in fusion.exprs():
        if expr.is_scalar or not expr.op.passes_values_on or expr.outputs[0] in outputs:
            continue
        if expr.scope:  # it takes a step's part
            continue
        (source,), (result,) = operands(expr), results(expr)
        if source in roots and not is_resharding(expr):
            roots[result] = roots[source]
        elif _is_input_or_its_cast(source) and is_resharding(expr):
            before, after = layout_of(source), layout_of(result)
            if before.mesh == after.mesh and after.contains(before):
                roots[result] = result
    return roots


def _is_input_or_its_cast(tensor: TensorView) -> bool:
    expr = tensor.producer
    return expr is None or (expr.op is ops.CAST and expr.inputs[0].producer is None)
