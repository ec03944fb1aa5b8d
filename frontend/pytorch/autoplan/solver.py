"""Cuts a module's weights over one mesh axis, by an integer program over its ops' factor rules.

Each op takes one Assignment, and pays for its share of the work. Each tensor pays for the moves
from the form in which it is made to those in which it is read, forward and backward. The ops that
repeated layers have in common share their variables, so the program does not grow with the depth.
"""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import highspy
import numpy
from torch import nn

from shardfuse.frontend.pytorch.autoplan.survey import Survey
from shardfuse.frontend.pytorch.specs import P, spec_for
from shardfuse.ir import ops
from shardfuse.ir.assignment import Assignment
from shardfuse.ir.extent import evaluate_all
from shardfuse.ir.graph.layout import Layout
from shardfuse.ir.graph.tensor_view import TensorView, involved, operands, results
from shardfuse.ir.graph.values import Expr
from shardfuse.ir.mesh import DeviceMesh
from shardfuse.ir.tiling import MeshLevel, canonical, has_window
from shardfuse.launch.transport import Kind
from shardfuse.multidevice.cost import collective_seconds
from shardfuse.stack import module_of

AXIS = "tp"
_MOST_LAYOUTS = 12  # that are tried for one tensor
# Of equally quick plans, the one with the fewest cuts is the easiest to read.
_SECONDS_A_CUT = 1e-9

Family = Hashable  # of ops, or of tensors, that share their variables


@dataclass(frozen=True, eq=False)
class Cut:
    """How the weights are sharded, and what one of the ranks then has to do for the whole batch."""

    ranks: int
    specs: Mapping[str, P]
    computing: float  # in the forward
    moving: float  # forward and backward
    latencies: float
    weight_bytes: Mapping[str, float]
    saved_bytes: Mapping[TensorView, float]


class _Form(NamedTuple):
    layout: Layout
    # Of a result: each rank has a term. Of an operand: each will have a term of its gradient.
    is_partial: bool = False


def cuts_over(survey: Survey, ranks: int, prices: tuple[float, ...]) -> list[Cut]:
    """The best one for each price, in seconds, of a byte of weights on a rank."""
    problem = _Problem(survey, ranks)
    found = {tuple(cut.specs.items()): cut for cut in map(problem.solve, prices)}
    return list(found.values())


class _Problem:
    def __init__(self, survey: Survey, ranks: int) -> None:
        self._survey, self._mesh = survey, DeviceMesh(range(ranks), [AXIS])
        self._batch_share = ranks / survey.cluster.devices
        self._kinds = dict(self._kinds_of_ops())
        self._firsts = {kind: expr for expr, kind in reversed(self._kinds.items())}
        # What makes each tensor: the kind of an op or of a weight, and the slot.
        self._makers: dict[TensorView, tuple[Family, int]] = {
            x: ((self._pattern(name), x.extents), 0) for x, name in survey.weights.items()
        }
        readers: dict[TensorView, dict[tuple[Family, int], None]] = defaultdict(dict)
        for expr, kind in self._kinds.items():
            for slot, tensor in enumerate(involved(expr)):
                if tensor.producer is expr:
                    self._makers[tensor] = kind, slot
                else:
                    readers[tensor][kind, slot] = None
        # Tensors that are made and read alike are priced once, by the first of them.
        made = (x for x in readers if x in self._makers)
        nets = {x: (self._makers[x], tuple(readers[x])) for x in made}
        firsts = {net: tensor for tensor, net in reversed(nets.items())}
        self._nets = [(*net, firsts[net], n) for net, n in Counter(nets.values()).items()]
        self._weights = {self._makers[x][0]: x for x in survey.weights}
        self._options = self._assignments()
        self._stored = {
            kind: [x for x in self._layouts[kind, 0] if self._spec(tensor, x) is not None]
            for kind, tensor in self._weights.items()
        }

    def _kinds_of_ops(self) -> Iterator[tuple[Expr, Family]]:
        earlier: Counter[Hashable] = Counter()
        patterns = {name: self._pattern(name) for name, _ in self._survey.module.named_modules()}
        for expr in self._survey.exprs:
            module, form = module_of(expr.source), (expr.op, *(x.extents for x in involved(expr)))
            earlier[module, expr.source, form] += 1
            place = earlier[module, expr.source, form]
            yield expr, (patterns.get(module, module), expr.source, form, place)

    def _pattern(self, name: str) -> str:
        """The same for a list's members. Bare layers take turns, as columns and rows do."""

        def number(match: re.Match[str]) -> str:
            holder = self._survey.module.get_submodule(name[: max(match.start() - 1, 0)])
            member = getattr(holder, match[0])
            if isinstance(member, nn.Module) and any(True for _ in member.children()):
                return "*"
            alike = [x for x in holder.children() if type(x) is type(member)]
            return f"*{alike.index(member) % 2}" if member in alike else match[0]

        return re.sub(r"(?<![^.])\d+(?![^.])", number, name)

    def _assignments(self) -> dict[Family, list[Assignment]]:
        """Those that follow from some cut of a weight or of attention's heads, op by op."""
        neighbours = defaultdict(list)
        for maker, readers, _, _ in self._nets:
            for reader in readers:
                neighbours[maker].append(reader)
                neighbours[reader].append(maker)
        options = {k: [Assignment.unsharded(x, self._mesh)] for k, x in self._firsts.items()}
        self._layouts: dict[Hashable, list[Layout]] = defaultdict(list)
        pending = list(self._seeds())
        for (kind, slot), layout in pending:
            known = self._layouts[kind, slot]
            if layout in known or len(known) == _MOST_LAYOUTS:
                continue
            known.append(layout)
            pending += ((other, layout) for other in neighbours[kind, slot])
            if kind in options:
                own = options[kind][0].following(slot, layout)
                layouts = list(map(own.layout, range(len(own.shapes))))
                has_windows = any(has_window(axis) for x in layouts for axis in x.axes)
                if own not in options[kind] and layouts[slot] == layout and not has_windows:
                    options[kind].append(own)
                    pending += (((kind, n), other) for n, other in enumerate(layouts))
        return options

    def _seeds(self) -> Iterator[tuple[tuple[Family, int], Layout]]:
        ranks, along = self._mesh.size, self._mesh.axes[0]

        def cut(tensor: TensorView, axis: int, block: int = 1) -> Layout:
            levels = canonical((MeshLevel(along, ranks, block),), tensor.extents[axis])
            return Layout.replicated(self._mesh, tensor.ndim).with_axis(axis, levels)

        for kind, tensor in self._weights.items():
            yield (kind, 0), Layout.replicated(self._mesh, tensor.ndim)
        for kind, expr in self._firsts.items() if ranks > 1 else ():
            query = involved(expr)[0]
            if expr.op is ops.ATTENTION and isinstance(heads := query.extents[-3:][0], int):
                groups = (n for n in range(1, heads // ranks + 1) if not heads % n)
                yield from (((kind, 0), cut(query, max(query.ndim - 3, 0), n)) for n in groups)
        for kind, tensor in self._weights.items() if ranks > 1 else ():
            sizes = enumerate(evaluate_all(tensor.extents, self._survey.sizes))
            yield from (((kind, 0), cut(tensor, axis)) for axis, size in sizes if size >= ranks)

    def _spec(self, weight: TensorView, layout: Layout) -> P | None:
        return spec_for(layout, evaluate_all(weight.extents, self._survey.sizes))

    def solve(self, price: float) -> Cut:
        survey, program = self._survey, _IntegerProgram()
        passes = 3 if survey.has_backward else 1
        chosen: dict[Family, list[int]] = {}
        for kind, count in Counter(self._kinds.values()).items():
            seconds = count * passes * self._scaled(expr := self._firsts[kind])
            shares = (self._work_share(expr, option) for option in self._options[kind])
            chosen[kind] = program.one_of([seconds * share for share in shares])
        for kind, count in Counter(self._makers[x][0] for x in survey.weights).items():
            costs = [
                count * price * self._held_bytes(self._weights[kind], x) + _SECONDS_A_CUT * n
                for n, x in enumerate(self._stored[kind])
            ]
            chosen[kind] = program.one_of(costs)
        for maker, readers, tensor, count in self._nets:
            made = self._by_form(maker, chosen)
            wanted = [self._by_form(reader, chosen) for reader in readers]
            for form in dict.fromkeys(form for own in wanted for form in own):
                costs = [count * sum(self._move(tensor, source, form)) for source in made]
                if any(costs):
                    needing = [own[form] for own in wanted if form in own]
                    program.pay_if_needed(needing, list(made.values()), costs)
        values = program.solve()
        return self._cut({kind: int(values[own].argmax()) for kind, own in chosen.items()})

    def _forms(self, kind: Family, slot: int) -> list[_Form]:
        """One for each option of an op or a weight."""
        if kind in self._stored:
            return list(map(_Form, self._stored[kind]))
        is_result = slot >= len(operands(self._firsts[kind]))
        return [
            _Form(
                layout := x.layout(slot),
                bool(x.partial_over) if is_result else any(x.levels) and not any(layout.axes),
            )
            for x in self._options[kind]
        ]

    def _by_form(
        self, end: tuple[Family, int], chosen: Mapping[Family, list[int]]
    ) -> dict[_Form, list[int]]:
        found = defaultdict(list)
        for form, variable in zip(self._forms(*end), chosen[end[0]], strict=True):
            found[form].append(variable)
        return found

    def _move(self, tensor: TensorView, made: _Form, wanted: _Form) -> tuple[float, float]:
        """The seconds of its collectives, and of its gradient's: for their bytes, and latencies."""
        survey, kinds = self._survey, []
        if made.is_partial:
            kinds.append(Kind.reduce_scatter if any(wanted.layout.axes) else Kind.all_reduce)
        elif not made.layout.contains(wanted.layout):
            kinds.append(Kind.all_gather)
        if tensor in survey.differentiated and wanted.is_partial:
            kinds.append(Kind.reduce_scatter if any(made.layout.axes) else Kind.all_reduce)
        elif tensor in survey.differentiated and not wanted.layout.contains(made.layout):
            kinds.append(Kind.all_gather)
        share = self._batch_share if tensor in survey.of_batch else 1
        whole, latencies = (
            sum(collective_seconds(survey.cluster, x, self._mesh.ranks, nbytes) for x in kinds)
            for nbytes in (survey.nbytes(tensor) * share, 0)
        )
        return whole - latencies, latencies

    def _scaled(self, expr: Expr) -> float:
        is_shared_out = results(expr)[0] in self._survey.of_batch
        return self._survey.seconds(expr) * (self._batch_share if is_shared_out else 1)

    def _work_share(self, expr: Expr, option: Assignment) -> float:
        return min(self._share(x, option.layout(n)) for n, x in enumerate(involved(expr)))

    def _share(self, tensor: TensorView, layout: Layout) -> float:
        """The first rank's. Ragged rows count as even."""
        sizes, shape = self._survey.sizes, tensor.extents
        try:
            held = evaluate_all(layout.largest_shape(shape), sizes)
        except KeyError:
            return 1 / self._mesh.size
        return math.prod(held) / (math.prod(evaluate_all(shape, sizes)) or 1)

    def _held_bytes(self, tensor: TensorView, layout: Layout) -> float:
        return self._survey.nbytes(tensor) * self._share(tensor, layout)

    def _cut(self, picks: Mapping[Family, int]) -> Cut:
        survey = self._survey

        def form(end: tuple[Family, int]) -> _Form:
            return self._forms(*end)[picks[end[0]]]

        def held(tensor: TensorView) -> float:
            return self._held_bytes(tensor, form(self._makers[tensor]).layout)

        computing = sum(
            count
            * self._scaled(x := self._firsts[kind])
            * self._work_share(x, self._options[kind][picks[kind]])
            for kind, count in Counter(self._kinds.values()).items()
        )
        moves = [
            numpy.multiply(count, self._move(tensor, form(maker), wanted))
            for maker, readers, tensor, count in self._nets
            for wanted in dict.fromkeys(map(form, readers))
        ]
        moving, latencies = map(float, sum(moves, numpy.zeros(2)))
        specs = {n: self._spec(x, form(self._makers[x]).layout) for x, n in survey.weights.items()}
        return Cut(
            self._mesh.size,
            {name: spec or P() for name, spec in specs.items()},
            computing / self._batch_share,
            moving / self._batch_share,
            latencies,
            {name: held(tensor) for tensor, name in survey.weights.items()},
            {tensor: held(tensor) for tensor in survey.saved if tensor.producer},
        )


class _IntegerProgram:
    """Variables from 0 to 1, whose costs are to be the least."""

    def __init__(self) -> None:
        self._costs: list[float] = []
        self._whole: list[int] = []
        self._rows: list[tuple[float, float, dict[int, int]]] = []

    def one_of(self, costs: list[float]) -> list[int]:
        variables = self._variables(costs)
        self._whole += variables
        self._rows.append((1, 1, dict.fromkeys(variables, 1)))
        return variables

    def pay_if_needed(
        self, needing: list[list[int]], sources: list[list[int]], costs: list[float]
    ) -> None:
        """If any reader takes one of its variables, the source that was taken costs so much."""
        moves = self._variables(costs)
        for move, source in zip(moves, sources, strict=True):
            self._rows.append((-math.inf, 0, {move: 1} | dict.fromkeys(source, -1)))
        for reader in needing:
            self._rows.append((0, math.inf, dict.fromkeys(moves, 1) | dict.fromkeys(reader, -1)))

    def solve(self) -> numpy.ndarray:
        solver, count = highspy.Highs(), len(self._costs)
        solver.setOptionValue("output_flag", False)
        solver.setOptionValue("mip_rel_gap", 1e-6)
        solver.addVars(count, numpy.zeros(count), numpy.ones(count))
        # HiGHS takes what is below 1e-7 for 0.
        costs = numpy.multiply(self._costs, 1e6 / (max(self._costs, default=0) or 1))
        solver.changeColsCost(count, numpy.arange(count), costs)
        kinds = numpy.full(len(self._whole), highspy.HighsVarType.kInteger)
        solver.changeColsIntegrality(len(self._whole), numpy.array(self._whole), kinds)
        for low, high, row in self._rows:
            solver.addRow(low, high, len(row), numpy.array([*row]), numpy.array([*row.values()]))
        solver.run()
        return numpy.array(solver.getSolution().col_value)

    def _variables(self, costs: list[float]) -> list[int]:
        self._costs += costs
        return list(range(len(self._costs) - len(costs), len(self._costs)))
