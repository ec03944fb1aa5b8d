"""Gathers each stored weight one matrix product ahead of its use, and again if it is used later.

    gather(w0) gather(w1) mm0  gather(w2) mm1  mm2  ...  mm2' gather(w0) mm1'  mm0'

A layer, here, is the uses of gathered inputs up to and including the next library call.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardfuse.ir import ops
from shardfuse.ir.assignment import is_resharding
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import layout_of, set_layout
from shardfuse.ir.graph.tensor_view import TensorView, operands, results
from shardfuse.ir.graph.values import Expr, Val
from shardfuse.ir.mesh import DeviceMesh
from shardfuse.ir.transforms.rewrite import copy_values

Layer = tuple[DeviceMesh | None, int]
# A gathered tensor, and the first of the neighbouring layers that share this copy of it.
Copy = tuple[TensorView, Layer]


def prefetch(fusion: Fusion, placed: set[str]) -> Fusion:
    """Takes a decomposed Fusion. Adds the gathered tensors' names to `placed`."""
    roots = _gathered(fusion)
    if (schedule := _schedule(fusion.exprs(), roots)) is None:
        return fusion
    new, values = copy_values(fusion)
    made: dict[tuple[TensorView, Copy], TensorView] = {}

    # A weight that is cast before it is gathered is cast no sooner than that.
    sources = (operands(root.producer)[0] for root in set(roots.values()) if root.producer)
    casts = {source: source.producer for source in sources if source.producer}
    waiting = dict(casts)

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
            new.append_like(expr, [given], [result])
        return made[tensor, copy]

    def read(value: Val, expr: Expr) -> Val:
        if isinstance(value, TensorView) and value in roots:
            return again(value, schedule.reads[expr][roots[value]])
        return copied(value)

    for expr in fusion.exprs():
        for copy in schedule.gathers_before.get(expr, ()):
            again(copy[0], copy)
        if expr.outputs[0] not in roots and expr.outputs[0] not in casts:
            inputs = [read(value, expr) for value in expr.inputs]
            new.append_like(expr, inputs, (values[value] for value in expr.outputs))
    placed.update(result.name for (tensor, copy), result in made.items() if tensor is copy[0])
    return new


class _Schedule(NamedTuple):
    reads: Mapping[Expr, Mapping[TensorView, Copy]]
    gathers_before: Mapping[Expr, Sequence[Copy]]


def _schedule(exprs: Sequence[Expr], roots: Mapping[TensorView, TensorView]) -> _Schedule | None:
    """None unless there are two layers and two weights, so that something can go ahead."""
    calls: Counter[DeviceMesh | None] = Counter()
    latest: dict[TensorView, tuple[Layer, int]] = {}
    reads: dict[Expr, dict[TensorView, Copy]] = defaultdict(dict)
    gathers: dict[Layer, list[Copy]] = defaultdict(list)
    # The layers whose gathers go before each Expr.
    starts: dict[Expr, list[Layer]] = defaultdict(list)
    for expr in (e for e in exprs if e.outputs[0] not in roots and roots.keys() & e.inputs):
        mesh = next(x.mesh for x in operands(expr) if x in roots)
        layer = (mesh, number := calls[mesh])
        if number == 0 and layer not in gathers:
            starts[exprs[0]].append(layer)
        for root in (roots[x] for x in operands(expr) if x in roots):
            first, last = latest.get(root, (layer, -2))
            if first[0] != mesh or number - last > 1:
                gathers[first := layer].append((root, layer))
            latest[root], reads[expr][root] = (first, number), (root, first)
        if expr.op.kind is ops.OpKind.LIBRARY:
            calls[mesh] += 1
            starts[expr].append((mesh, number + 1))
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
