"""Lowers each distinct group of ops once. A model's layers then share their kernels."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import replace

from shardfuse.codegen.lowering.indexing import Placements
from shardfuse.codegen.lowering.lower import NotOneKernel, lower
from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.ir.graph.values import Expr, Val
from shardfuse.runtime.kernels.kernel import Kernel
from shardfuse.runtime.scheduling.steps import Launch
from shardfuse.segmenter.options import Refusal


class Lowered:
    """For the Fusions of one program, in which a scalar's name says what it is."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        # By a group's form: what became of the first such group, and that one's values in order.
        self._groups: dict[Hashable, tuple[Kernel | Refusal, list[Val]]] = {}

    def number(self, description: Hashable) -> int:
        """The same for equal descriptions, and quicker to compare."""
        return self._numbers.setdefault(description, len(self._numbers))

    def find(self, group: "Group") -> tuple[Kernel | Refusal, list[Val]]:
        if (found := self._groups.get(group.form)) is None:
            found = self._groups[group.form] = group.lower(), group.values
        return found


class Forms:
    """All that lowering reads of each Expr of one Fusion."""

    def __init__(self, placements: Placements, lowered: Lowered) -> None:
        self.placements, self.lowered = placements, lowered
        self._known: dict[Expr, tuple[int, list[Val]]] = {}

    def __getitem__(self, expr: Expr) -> tuple[int, list[Val]]:
        """A number for its form, and its tensors, each followed by the buffer that holds it."""
        if (known := self._known.get(expr)) is None:
            parts: list[Hashable] = [expr.op, expr.attrs, expr.source, len(expr.inputs)]
            values: list[Val] = []
            for value in (*expr.inputs, *expr.outputs):
                if not isinstance(value, TensorView):
                    parts.append((value.data_type, value.name))
                    continue
                buffer = (at := self.placements[value]).buffer
                parts.append((value.data_type, value.extents, at.strides, at.offset))
                parts.append((buffer.data_type, buffer.extents))
                values += value, buffer
            known = self._known[expr] = self.lowered.number(tuple(parts)), values
        return known


class Group:
    def __init__(self, exprs: Sequence[Expr], stored: Sequence[TensorView], forms: Forms) -> None:
        self._exprs, self._stored, self._placements = tuple(exprs), stored, forms.placements
        numbers, used = zip(*map(forms.__getitem__, exprs), strict=True)
        places: dict[Val, int] = {}
        wiring = [places.setdefault(x, len(places)) for values in (*used, stored) for x in values]
        self.form, self.values = (numbers, tuple(wiring)), list(places)
        self._outcome, self._models = forms.lowered.find(self)

    def lower(self) -> Kernel | Refusal:
        try:
            return Kernel(lower(self._exprs, self._stored, self._placements), self._exprs)
        except NotOneKernel as reason:
            return Refusal(str(reason))

    @property
    def scheduler(self) -> str | Refusal:
        if isinstance(self._outcome, Kernel):
            return self._outcome.nest.scheduler
        names = {a.name: b.name for a, b in zip(self._models, self.values, strict=True)}
        return Refusal(re.sub(r"^T\d+", lambda x: names.get(x[0], x[0]), self._outcome.reason))

    def launch(self) -> Launch:
        assert isinstance(kernel := self._outcome, Kernel)
        own = dict(zip(self._models, self.values, strict=True))
        pointers = [replace(x, buffer=own[x.buffer]) for x in kernel.nest.pointers]  # type: ignore[arg-type]
        return Launch(kernel, tuple(pointers))
