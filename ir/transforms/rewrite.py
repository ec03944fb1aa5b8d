"""Copies of a Fusion, with some Exprs or extents replaced. Values keep their names."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from shardfuse.ir.dtypes import DataType
from shardfuse.ir.extent import Extent, Symbolic
from shardfuse.ir.graph.container import IrContainer
from shardfuse.ir.graph.fusion import NO_ATTRS, Fusion
from shardfuse.ir.graph.tensor_view import TensorView, tensors
from shardfuse.ir.graph.values import Expr, Scalar, Val
from shardfuse.ir.ops import Op
from shardfuse.ir.ops.shapes import Attrs, Domain

Resize = Callable[[Extent], Extent]


@dataclass(frozen=True)
class Site:
    """An Expr of the original, and the copies of its values, which a rule must connect."""

    expr: Expr
    fusion: Fusion
    inputs: list[Val]
    outputs: list[Val]

    def define(self, output: Val, op: Op, *inputs: Val, attrs: Attrs = NO_ATTRS) -> None:
        self.fusion.append(op, inputs, [output], attrs, self.expr.source)

    def temporary(
        self, dtype: DataType, domain: Domain, op: Op, *inputs: Val, attrs: Attrs = NO_ATTRS
    ) -> TensorView:
        self.define(tensor := self.fusion.new_tensor(dtype, domain), op, *inputs, attrs=attrs)
        return tensor

    def keep(
        self, inputs: Sequence[Val] | None = None, outputs: Sequence[Val] | None = None
    ) -> None:
        """Records the op itself."""
        expr = self.expr
        self.fusion.append(
            expr.op, inputs or self.inputs, outputs or self.outputs, expr.attrs, expr.source
        )


def copy_value(value: Val, into: Fusion, resize: Resize = lambda size: size) -> Val:
    """The same value under the same name, with no definition yet."""
    if isinstance(value, TensorView):
        domain = value.domain().copy(into.container, resize)
        tensor = TensorView(into.container, value.data_type, domain, value.name)
        tensor.mesh, tensor.mesh_is_inherited = value.mesh, value.mesh_is_inherited
        tensor.is_host_scalar, tensor.pins_ops = value.is_host_scalar, value.pins_ops
        return into.adopt(tensor)
    assert isinstance(value, Scalar)
    if isinstance(value.value, Symbolic):
        return into.adopt(Scalar(into.container, value.data_type, resize(value.value)))
    return into.adopt(Scalar(into.container, value.data_type, value.value, value.name))


def rewrite(
    fusion: Fusion,
    rule: Callable[[Site], None],
    container: IrContainer | None = None,
    resize: Resize = lambda size: size,
) -> tuple[Fusion, dict[Expr, list[Expr]]]:
    """Returns the new Fusion, by default in the same container, and what each Expr became."""
    copy = Fusion(container or fusion.container)
    copy.requirements = dict(fusion.requirements)
    values = {value: copy_value(value, copy, resize) for value in fusion.vals()}
    for value in fusion.inputs():
        copy.add_input(values[value])
    became = {}
    for expr in fusion.exprs():
        start = len(copy.recorded)
        inputs, outputs = ([values[v] for v in side] for side in (expr.inputs, expr.outputs))
        rule(Site(expr, copy, inputs, outputs))
        became[expr] = copy.recorded[start:]
    for tensor in tensors([values[output] for output in fusion.outputs()]):
        copy.add_output(tensor)
    return copy, became


def copy_fusion(fusion: Fusion, resize: Resize = lambda size: size) -> Fusion:
    """In a container of its own, with no dead Exprs, and `resize` applied to every extent."""

    def resized(site: Site) -> None:
        expr = site.expr
        site.fusion.append(
            expr.op, site.inputs, site.outputs, expr.attrs.resized(resize), expr.source
        )

    return rewrite(fusion, resized, fusion.container.fork(), resize)[0]


def reordered(fusion: Fusion, exprs: Iterable[Expr]) -> Fusion:
    """A copy whose Exprs come in this order, which must put producers first."""
    ordered = Fusion.over(fusion.container, fusion.inputs(), exprs, fusion.outputs(), fusion)
    return rewrite(ordered, Site.keep, fusion.container.fork())[0]


def deferring(exprs: Sequence[Expr], after: Mapping[Expr, Iterable[Expr]]) -> list[Expr]:
    """In their order, but that each waits for its producers, and for those that it is `after`."""
    places = {expr: place for place, expr in enumerate(exprs)}
    waiting, followers = [0] * len(exprs), defaultdict[Expr, list[int]](list)
    for place, expr in enumerate(exprs):
        for earlier in (*(value.producer for value in expr.inputs), *after.get(expr, ())):
            if earlier is not None:
                waiting[place] += 1
                followers[earlier].append(place)
    ready, ordered = [places[expr] for expr in exprs if not waiting[places[expr]]], []
    while ready:
        ordered.append(exprs[heapq.heappop(ready)])
        for place in followers[ordered[-1]]:
            waiting[place] -= 1
            if not waiting[place]:
                heapq.heappush(ready, place)
    assert len(ordered) == len(exprs), "the Exprs wait for one another"
    return ordered
