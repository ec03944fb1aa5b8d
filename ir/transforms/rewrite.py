"""Copies of a Fusion, with some Exprs or extents replaced. Values keep their names."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from shardfuse.ir.extent import Extent, Symbolic
from shardfuse.ir.graph.builder import Builder
from shardfuse.ir.graph.container import IrContainer
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.tensor_view import TensorView, tensors
from shardfuse.ir.graph.values import Expr, Scalar, Val, outermost_runs
from shardfuse.ir.ops.attrs import Attrs
from shardfuse.ir.ops.shapes import Reduced

Resize = Callable[[Extent], Extent]
T = TypeVar("T")


class Site(NamedTuple):
    """An Expr of the original, and the copies of its values, which a rule must connect."""

    expr: Expr
    fusion: Fusion
    inputs: list[Val]
    outputs: list[Val]

    @property
    def build(self) -> Builder:
        return Builder(self.fusion, self.expr.source, self.expr.scope)

    def keep(
        self,
        inputs: Sequence[Val] | None = None,
        outputs: Sequence[Val] | None = None,
        attrs: Attrs | None = None,
    ) -> None:
        """Records the op itself."""
        expr, inputs, outputs = self.expr, inputs or self.inputs, outputs or self.outputs
        self.fusion.append(expr.op, inputs, outputs, attrs or expr.attrs, expr.source, expr.scope)


def _same(size: Extent) -> Extent:
    return size


def copy_value(value: Val, into: Fusion, resize: Resize = _same) -> Val:
    """The same value under the same name, with no definition yet."""
    if isinstance(value, TensorView):
        tensor, is_shared = value.twin(into.container), into.is_frozen and value.is_frozen
        if is_shared and resize is _same:
            return into.adopt(tensor)
        tensor.is_frozen = into.is_frozen
        if value.is_bare:
            if not is_shared or _is_resized(value, resize):
                shape = (
                    Reduced(resize(x.size)) if isinstance(x, Reduced) else resize(x)
                    for x in value.logical_shape
                )
                tensor.set_shape(tuple(shape))
        elif not is_shared or _is_resized(value, resize):
            tensor.set_domain(value.domain().copy(into.container, resize))
        return into.adopt(tensor)
    assert isinstance(value, Scalar)
    if isinstance(value.value, Symbolic):
        return into.adopt(Scalar(into.container, value.data_type, resize(value.value)))
    return into.adopt(Scalar(into.container, value.data_type, value.value, value.name))


def _is_resized(tensor: TensorView, resize: Resize) -> bool:
    sizes = [x.size if isinstance(x, Reduced) else x for x in tensor.logical_shape]
    if any(resize(size) != size for size in sizes):
        return True
    return not tensor.is_bare and tensor.domain_to_read().is_resized_by(resize)


def copy_values(
    fusion: Fusion, container: IrContainer | None = None, resize: Resize = _same
) -> tuple[Fusion, dict[Val, Val]]:
    """A Fusion with no Exprs yet, and its copy of each value. By default, the container is new."""
    copy = Fusion(container or fusion.container.fork())
    copy.requirements, copy.computed_sizes = dict(fusion.requirements), fusion.computed_sizes
    copy.is_frozen = fusion.is_frozen
    values = {value: copy_value(value, copy, resize) for value in fusion.vals()}
    for value in fusion.inputs():
        copy.add_input(values[value])
    for tensor in tensors(values[output] for output in fusion.outputs()):
        copy.add_output(tensor)
    return copy, values


def rewrite(
    fusion: Fusion,
    rule: Callable[[Site], None],
    container: IrContainer | None = None,
    resize: Resize = _same,
    order: Iterable[Expr] | None = None,
) -> Fusion:
    """A copy in which the rule has recorded each live Expr. An `order` puts producers first."""
    copy, values = copy_values(fusion, container, resize)
    for expr in fusion.exprs() if order is None else order:
        rule(Site(expr, copy, [values[x] for x in expr.inputs], [values[x] for x in expr.outputs]))
    return copy


def copy_fusion(fusion: Fusion, resize: Resize = _same) -> Fusion:
    """With no dead Exprs, and `resize` applied to every extent."""
    if resize is _same:
        return rewrite(fusion, Site.keep)
    return rewrite(
        fusion, lambda site: site.keep(attrs=site.expr.attrs.resized(resize)), None, resize
    )


def deferring(exprs: Sequence[Expr], after: Mapping[Expr, Iterable[Expr]]) -> list[Expr]:
    """In their order, but that each waits for its producers, and for those that it is `after`.

    A loop moves as a whole.
    """
    runs = outermost_runs(exprs)
    place = {expr: number for number, run in enumerate(runs) for expr in run}

    def earlier(run: Sequence[Expr]) -> set[int]:
        producers = (x.producer for expr in run for x in expr.inputs if x.producer)
        others = (other for expr in run for other in after.get(expr, ()))
        return {place[expr] for expr in (*producers, *others)} - {place[run[0]]}

    order = topological_order({number: earlier(run) for number, run in enumerate(runs)})
    return [expr for number in order for expr in runs[number]]


def topological_order(predecessors: Mapping[T, Collection[T]]) -> list[T]:
    """The keys in their own order, except that each waits for its predecessors."""
    items = list(predecessors)
    waiting = [len(earlier) for earlier in predecessors.values()]
    followers = defaultdict[T, list[int]](list)
    for place, item in enumerate(items):
        for earlier in predecessors[item]:
            followers[earlier].append(place)
    ready, ordered = [place for place, count in enumerate(waiting) if not count], []
    while ready:
        ordered.append(items[heapq.heappop(ready)])
        for place in followers[ordered[-1]]:
            waiting[place] -= 1
            if not waiting[place]:
                heapq.heappush(ready, place)
    assert len(ordered) == len(items), "they wait for one another in a cycle"
    return ordered
