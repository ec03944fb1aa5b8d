"""A folded Fusion has only the first few of a model's equal layers. Unfolding puts the rest back.

    folded      head  A  B  C           tail
    unfolded    head  A  B  B  B  B  C  tail

It has all the inputs, though it reads only some, and an earlier output stands in for each that it
does not make. Passes can run before it is unfolded: the period to repeat is found in whatever they
have made of the layers, and only counts if the next one is just like it.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import form_of
from shardfuse.ir.graph.loops import Loop, Task
from shardfuse.ir.graph.tensor_view import TensorView, tensors
from shardfuse.ir.graph.values import Expr, Scalar, Val
from shardfuse.ir.transforms.rewrite import copy_value
from shardfuse.ir.transforms.wiring import Wiring
from shardfuse.stack import in_module, module_of

# Two that show the period, and one more as passes move ops across a period's edge.
KEPT = 3

# For one part in a period, its place among the inputs or the outputs in each period.
Places = tuple[int, ...]


@dataclass(frozen=True)
class Repeat:
    left_out: int  # periods, after the KEPT ones
    ops: int  # in each
    inputs: tuple[Places, ...]
    outputs: tuple[Places, ...]
    # For each submodule's name, that of the one which has its part in the next period.
    following: Mapping[str, str]

    def __str__(self) -> str:
        return f"Folded: {self.left_out} more repeats of a layer of {self.ops} ops"


class Unfolded(NamedTuple):
    fusion: Fusion
    # For each Repeat, the Exprs of its periods that are all alike.
    periods: list[list[list[Expr]]]


class _Period(NamedTuple):
    repeat: Repeat
    start: int
    end: int
    successors: dict[Val, Val]  # each value's counterpart in the next period
    # For each of the Repeat's inputs and outputs that differs between periods, this one's index.
    inputs: dict[Places, int]
    outputs: dict[Places, int]


def can_unfold(fusion: Fusion, repeats: Sequence[Repeat]) -> bool:
    return _periods(fusion, repeats) is not None


def unfold(fusion: Fusion, repeats: Sequence[Repeat]) -> Unfolded | None:
    """None if the layers are no longer alike."""
    periods = _periods(fusion, repeats)
    return None if periods is None else _Unfolding(fusion, periods).run()


def written_out(fusion: Fusion, repeats: Sequence[Repeat]) -> Fusion:
    """For one that is known to unfold."""
    if not repeats:
        return fusion
    unfolded = unfold(fusion, repeats)
    assert unfolded is not None
    return unfolded.fusion


def _periods(fusion: Fusion, repeats: Sequence[Repeat]) -> list[_Period] | None:
    periods = list(filter(None, map(_Finder(fusion).period_of, repeats)))
    are_apart = all(earlier.end <= later.start for earlier, later in pairwise(periods))
    return periods if len(periods) == len(repeats) and are_apart else None


class _Finder:
    def __init__(self, fusion: Fusion) -> None:
        self._exprs, self._inputs = fusion.exprs(), fusion.inputs()
        self._outputs = list[Val](fusion.outputs())
        self._ends = {*self._inputs, *self._outputs}
        uses = [[x for x in e.inputs + e.outputs if not _is_constant(x)] for e in self._exprs]
        self._wiring = Wiring(list(map(_form, self._exprs)), uses)
        self._last_uses = {value: n for n, used in enumerate(uses) for value in used}
        self._first_uses = {value: n for n, used in [*enumerate(uses)][::-1] for value in used}

    def period_of(self, repeat: Repeat) -> _Period | None:
        """One that reads one of each of its inputs, and makes one of each of its outputs."""
        given = {places: [self._inputs[n] for n in places[:KEPT]] for places in repeat.inputs}
        made = {places: [self._outputs[n] for n in places[:KEPT]] for places in repeat.outputs}
        # An op may need only an input's shape, and all the layers may save the same tensor.
        given = {key: own for key, own in given.items() if self._first_uses.keys() & own}
        made = {key: own for key, own in made.items() if len(set(own)) > 1}
        columns = [*given.values(), *made.values()]
        rows = [[self._first_uses.get(value, -1) for value in column] for column in columns]
        if not given or not all(0 <= a < b for row in rows for a, b in pairwise(row)):
            return None
        length, first = rows[0][1] - rows[0][0], min(row[0] for row in rows)
        earliest, latest = max(row[0] for row in rows) - length + 1, min(row[-2] for row in rows)
        for start in range(max(earliest, 0), latest + 1):
            if self._exprs[start].scope or self._wiring.periods(start, length) < 2:
                continue
            pairs = self._wiring.columns(start, length, 2)
            new = {own: later for (own, later), is_new in pairs if is_new and own in self._ends}
            wanted = [[pair for pair in pairwise(column) if pair[0] in new] for column in columns]
            if any(len(x) != 1 for x in wanted) or {x[0] for x in wanted} != set(new.items()):
                continue
            # What the layers before it make must come through it, to be moved on with it.
            successors = {own: later for (own, later), _ in pairs}
            earlier = (value for value, n in self._first_uses.items() if first <= n < start)
            if all(value in successors or self._last_uses[value] < start for value in earlier):
                indices = (_indices(given, new), _indices(made, new))
                return _Period(repeat, start, start + length, successors, *indices)
        return None


def _indices(columns: Mapping[Places, Sequence[Val]], own: Container[Val]) -> dict[Places, int]:
    return {places: [x in own for x in values].index(True) for places, values in columns.items()}


def _is_constant(value: Val) -> bool:
    return isinstance(value, Scalar) and value.value is not None


def _form(expr: Expr) -> Hashable:
    """All but which tensors and loops it has."""
    tasks = tuple((loop.index, loop.order, number) for loop, number in expr.scope)
    values = map(_form_of_value, (*expr.inputs, *expr.outputs))
    return expr.op, expr.attrs, expr.source, tasks, len(expr.inputs), *values


def _form_of_value(value: Val) -> Hashable:
    if not isinstance(value, TensorView):
        return value.data_type, _is_constant(value) and value.name
    flags = value.mesh_is_inherited, value.pins_ops, value.is_host_scalar
    cuts = value.mesh and (form_of(value).layout, form_of(value).reductions)
    return value.data_type, value.logical_shape, cuts, flags


class _Unfolding:
    def __init__(self, folded: Fusion, periods: Sequence[_Period]) -> None:
        self._exprs, self._periods = folded.exprs(), periods
        self._fusion = fusion = Fusion.over(folded.container.fork(), (), (), (), folded)
        self._old_inputs = folded.inputs()
        # What stands for each value, and for each submodule's name, in the period being copied.
        self._values = {value: copy_value(value, fusion) for value in folded.vals()}
        self._modules = {name: name for name in map(module_of, (x.source for x in self._exprs))}
        self._inputs = [self._values[value] for value in self._old_inputs]
        self._outputs = tensors(self._values[tensor] for tensor in folded.outputs())
        self._output_places: dict[Val, list[int]] = {}
        stand_ins = {n for period in periods for places in period.outputs for n in places[KEPT:]}
        for place, tensor in enumerate(folded.outputs()):
            if place not in stand_ins:
                self._output_places.setdefault(tensor, []).append(place)
        self._moved_outputs: dict[int, int] = {}

    def run(self) -> Unfolded:
        exprs, done, copied = self._exprs, 0, []
        for period in self._periods:
            self._lay_out_inputs(period)
            self._copy(exprs[done : period.start])
            copied.append([self._copy(own := exprs[period.start : period.end])])
            for shift in range(1, period.repeat.left_out + 1):
                self._move_on(period, shift)
                self._values |= {y: self._another(y) for expr in own for y in expr.outputs}
                copied[-1].append(self._copy(own))
            done = period.end
        self._copy(exprs[done:])
        for value in self._inputs:
            self._fusion.add_input(value)
        for tensor in self._outputs:
            self._fusion.add_output(tensor)
        return Unfolded(self._fusion, copied)

    def _lay_out_inputs(self, period: _Period) -> None:
        """Each is like the one whose part it takes. Those that were not read had no layout."""
        for places, index in period.inputs.items():
            for number, place in enumerate(places[index + 1 :], index + 1):
                model = self._old_inputs[places[max(index, number - period.repeat.left_out)]]
                self._inputs[place] = copy_value(model, self._fusion)
                self._inputs[place].name = self._old_inputs[place].name

    def _move_on(self, period: _Period, shift: int) -> None:
        """From here on, each value of the layers stands for its counterpart one period later."""
        values, following = self._values, period.repeat.following
        values |= {own: values[later] for own, later in period.successors.items()}
        for places, index in period.inputs.items():
            for place, moved in zip(places[index:KEPT], places[index + shift :], strict=False):
                values[self._old_inputs[place]] = self._inputs[moved]
        for places, index in period.outputs.items():
            self._moved_outputs.update(
                zip(places[index:KEPT], places[index + shift :], strict=False)
            )
        self._modules = {own: following.get(now, now) for own, now in self._modules.items()}

    def _another(self, value: Val) -> Val:
        made, container = copy_value(value, self._fusion), self._fusion.container
        letter, kind = ("T", "tensor") if isinstance(value, TensorView) else ("s", "scalar")
        made.name = f"{letter}{container.next_number(kind)}"
        return made

    def _copy(self, exprs: Sequence[Expr]) -> list[Expr]:
        fusion, value_of, first = self._fusion, self._values.__getitem__, len(self._fusion.recorded)
        loops = {loop: Loop(loop.index, loop.order) for expr in exprs for loop, _ in expr.scope}
        sources = {id(expr.source): expr.source for expr in exprs}
        sources = {key: in_module(x, self._modules[module_of(x)]) for key, x in sources.items()}
        for expr in exprs:
            scope = expr.scope and tuple(Task(loops[loop], number) for loop, number in expr.scope)
            inputs, outputs = map(value_of, expr.inputs), map(value_of, expr.outputs)
            fusion.append(expr.op, inputs, outputs, expr.attrs, sources[id(expr.source)], scope)
        for old in (y for expr in exprs for y in expr.outputs if y in self._output_places):
            for place in self._output_places[old]:
                (self._outputs[self._moved_outputs.get(place, place)],) = tensors([value_of(old)])
        return fusion.recorded[first:]
