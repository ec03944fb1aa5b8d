"""Lowers each distinct group of ops once. A model's layers then share their kernels."""

import re
from collections.abc import Hashable, Iterable, Sequence

from shardfuse.codegen.lowering.indexing import Placements
from shardfuse.codegen.lowering.lower import NotOneKernel, lower
from shardfuse.codegen.lowering.nest import Pointer
from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.ir.graph.values import Expr, Val, scalar_ancestry
from shardfuse.runtime.kernels.kernel import Kernel
from shardfuse.runtime.scheduling.steps import Launch
from shardfuse.segmenter.options import Refusal


class Lowered:
    """The kernels that have been made for the Fusions of one program, by their forms.

    Each entry also has the tensors of the first that had its form, in the order of `wiring`.
    """

    def __init__(self) -> None:
        self.kernels: dict[Hashable, tuple[Kernel | Refusal, list[TensorView]]] = {}
        self._numbers: dict[Hashable, int] = {}

    def number(self, description: Hashable) -> int:
        """The same for equal descriptions, and quicker to compare."""
        return self._numbers.setdefault(description, len(self._numbers))


def wiring(uses: Iterable[TensorView]) -> tuple[tuple[int, ...], list[TensorView]]:
    """Which of the uses are of one tensor, and the distinct tensors."""
    places: dict[TensorView, int] = {}
    return tuple([places.setdefault(x, len(places)) for x in uses]), list(places)


def _form_of_expr(expr: Expr) -> Hashable:
    """All but which tensors it has."""
    values = map(form_of_value, (*expr.inputs, *expr.outputs))
    return expr.op, expr.attrs, expr.source, len(expr.inputs), *values


def form_of_value(value: Val) -> Hashable:
    """The name of a constant, a size or an input says what it is."""
    if isinstance(value, TensorView):
        return value.data_type, value.extents
    if value.producer is None:
        return value.data_type, value.name
    places: dict[Val, int] = {x: place for place, x in enumerate(scalar_ancestry([value]))}
    return tuple(
        (x.data_type, x.producer.op, x.producer.source, *map(places.get, x.producer.inputs))
        if x.producer
        else (x.data_type, x.name)
        for x in places
    )


class Lowerer:
    """For the groups of one Fusion."""

    def __init__(self, placements: Placements, lowered: Lowered) -> None:
        self._placements, self._lowered = placements, lowered
        self._forms: dict[Expr, tuple[int, list[TensorView]]] = {}

    def scheduler(self, exprs: Sequence[Expr], stored: Sequence[TensorView]) -> str | Refusal:
        outcome, first, own = self._find(exprs, stored)
        if isinstance(outcome, Kernel):
            return outcome.nest.scheduler
        names = {theirs.name: ours.name for theirs, ours in zip(first, own, strict=True)}
        return Refusal(re.sub(r"^T\d+", lambda name: names[name[0]], outcome.reason))

    def launch(self, exprs: Sequence[Expr], stored: Sequence[TensorView]) -> Launch:
        kernel, first, own = self._find(exprs, stored)
        assert isinstance(kernel, Kernel)
        buffers = dict(zip(first, own, strict=True))
        pointers = (Pointer(buffers[x.buffer], x.offset) for x in kernel.nest.pointers)
        return Launch(kernel, tuple(pointers))

    def _find(
        self, exprs: Sequence[Expr], stored: Sequence[TensorView]
    ) -> tuple[Kernel | Refusal, list[TensorView], list[TensorView]]:
        numbers, used = zip(*map(self._form, exprs), strict=True)
        links, own = wiring(x for tensors in (*used, stored) for x in tensors)
        if (key := (numbers, links)) not in self._lowered.kernels:
            self._lowered.kernels[key] = self._lower(exprs, stored), own
        return *self._lowered.kernels[key], own

    def _form(self, expr: Expr) -> tuple[int, list[TensorView]]:
        """A number for all that lowering reads of it; and its tensors, each with its buffer."""
        if (known := self._forms.get(expr)) is None:
            parts, used = [_form_of_expr(expr)], []
            for tensor in (x for x in (*expr.inputs, *expr.outputs) if isinstance(x, TensorView)):
                at = self._placements[tensor]
                parts.append((at.strides, at.offset, at.buffer.data_type, at.buffer.extents))
                used += [tensor, at.buffer]
            known = self._forms[expr] = self._lowered.number(tuple(parts)), used
        return known

    def _lower(self, exprs: Sequence[Expr], stored: Sequence[TensorView]) -> Kernel | Refusal:
        try:
            return Kernel(lower(exprs, stored, self._placements), tuple(exprs))
        except NotOneKernel as reason:
            return Refusal(str(reason))
