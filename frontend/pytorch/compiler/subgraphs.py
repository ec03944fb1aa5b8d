"""Runs the programs before a capture's breaks, for as long as the values fit that capture."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch

from shardfuse.cache import Cache
from shardfuse.frontend.pytorch.compiler.ports import Ports, Want
from shardfuse.frontend.pytorch.compiler.program import Invocation, Program
from shardfuse.frontend.pytorch.graph.breaks import Break, Reading, split
from shardfuse.frontend.pytorch.graph.nodes import Node, Value, needed, operands_of
from shardfuse.frontend.pytorch.placed import Distribution
from shardfuse.launch.communicator import Communicator
from shardfuse.multidevice.diagnostics.explain import Plan
from shardfuse.multidevice.diagnostics.reports import BreakReport
from shardfuse.multidevice.plan_options import PlanOptions

if TYPE_CHECKING:
    from shardfuse.frontend.pytorch.capture.capture import Capture
    from shardfuse.frontend.pytorch.graph.symbols import Extents

MAX_PROGRAMS = 1024


class Held(NamedTuple):
    local: torch.Tensor
    distribution: Distribution | None


class Runner:
    """Runs each program for a call. Its subclasses serve `check` and `explain`."""

    has_values = True

    def begin(self) -> None:
        """The call starts, or starts over."""

    def run(
        self, program: Program, given: Sequence[torch.Tensor], call: Invocation, at: Break
    ) -> tuple[Reading, list[torch.Tensor]]:
        """Returns what the host reads, and the tensors that are carried on."""
        read, *carried = (output.local for output in program.run(given, call))
        return at.reading if read.is_meta else tuple(read.reshape(-1).tolist()), carried


RUNNER = Runner()


class Checker(Runner):
    def run(
        self, program: Program, given: Sequence[torch.Tensor], call: Invocation, at: Break
    ) -> tuple[Reading, list[torch.Tensor]]:
        program.check(given, call)
        return super().run(program, given, call, at)


class Explainer(Runner):
    """It takes the capture's own readings for true."""

    has_values = False

    def __init__(self) -> None:
        self.plans: list[tuple[Plan, BreakReport]] = []

    def begin(self) -> None:
        self.plans = []

    def run(
        self, program: Program, given: Sequence[torch.Tensor], call: Invocation, at: Break
    ) -> tuple[Reading, list[torch.Tensor]]:
        assumed = [
            x for x, is_symbol in zip(at.reading, at.is_symbol, strict=True) if not is_symbol
        ]
        self.plans.append((program.explain(None, call), BreakReport(at.source, tuple(assumed))))
        return at.reading, [torch.empty((), device="meta")] * (len(call.outputs) - 1)


class Draws:
    """A call that starts over must draw the same numbers, or it would favour some branches."""

    def __init__(self) -> None:
        self.state: torch.Tensor | None = None

    def repeat(self) -> None:
        """From here on it draws what it did after the first `repeat`."""
        if self.state is None:
            self.state = torch.get_rng_state()
        else:
            Communicator.instance().draw(partial(_restore, self.state))


def _restore(state: torch.Tensor) -> int:
    torch.set_rng_state(state)
    return 0


class Walk(NamedTuple):
    readings: list[Reading]
    numbers: list[float]  # of the symbols, with those that were read
    carried: list[Held] | None  # to the last program; None if a reading does not fit


class Subgraphs:
    """`rest` is the capture less what they compute. It takes that as further inputs."""

    def __init__(self, capture: Capture, plan_options: PlanOptions) -> None:
        backward, self._capture = capture.backward, capture
        nodes = [*capture.nodes, *(backward.nodes if backward else ())]
        self._subgraphs = split(nodes, capture.inputs, capture.breaks, ends := capture.ends)
        carried = dict.fromkeys(x for subgraph in self._subgraphs for x in subgraph.carried)
        read = {*ends, *operands_of(needed(nodes, ends, carried))}

        def without_carried(nodes: Sequence[Node]) -> list[Node]:
            return [node for node in nodes if carried.keys().isdisjoint(node.results)]

        taken = [value for value in carried if value in read]
        self.rest = replace(
            capture,
            nodes=without_carried(capture.nodes),
            backward=backward and replace(backward, nodes=without_carried(backward.nodes)),
            inputs=[*capture.inputs, *taken],
            data=[*capture.data, *taken],
            carried=taken,
        )
        # What each program reads, and the place of the last one that reads each value.
        self._operands = [
            dict.fromkeys([*operands_of(subgraph.nodes), at.value])
            for subgraph, at in zip(self._subgraphs, capture.breaks, strict=True)
        ]
        self._last_use = {x: n for n, own in enumerate([*self._operands, taken]) for x in own}
        self.is_random = any(x.is_random for subgraph in self._subgraphs for x in subgraph.nodes)
        self._plan_options = replace(plan_options, cuda_graph=False)
        self._programs: Cache[Hashable, Program] = Cache(MAX_PROGRAMS)

    def walk(
        self, inputs: Sequence[Held], numbers: Sequence[float], extents: Extents, runner: Runner
    ) -> Walk:
        capture, walk = self._capture, Walk([], list(numbers), None)
        held = dict(zip(capture.inputs, inputs, strict=True))
        # Every program gets a sharded input, if there is one, so that the ranks run it together.
        anchor = [x for x, own in held.items() if own.distribution][:1] or capture.inputs[:1]
        runner.begin()
        for place, (subgraph, at) in enumerate(zip(self._subgraphs, capture.breaks, strict=True)):
            given = {x: held[x] for x in (*anchor, *self._operands[place]) if x in held}
            padded = capture.symbols.padded(walk.numbers)
            program = self._program(place, given, extents, padded)
            call = program.invocation(padded)
            reading, carried = runner.run(program, [x.local for x in given.values()], call, at)
            walk.readings.append(reading)
            if capture.misfit(numbers, walk.readings):
                return walk
            walk.numbers.extend(x for x, y in zip(reading, at.is_symbol, strict=True) if y)
            made = map(Held, carried, program.distributions(call)[1:])
            held.update(zip(subgraph.carried, made, strict=True))
            for value in given.keys() - capture.inputs:
                if self._last_use[value] == place:
                    del held[value]
        return walk._replace(carried=[held[value] for value in self.rest.carried])

    def _program(
        self, place: int, given: dict[Value, Held], extents: Extents, numbers: Sequence[float]
    ) -> Program:
        inputs = {value: own.distribution for value, own in given.items()}
        if (key := (place, extents, *inputs.values())) not in self._programs:
            (nodes, carried), at = self._subgraphs[place], self._capture.breaks[place]
            outputs = [(at.value, Want.WHOLE), *((value, Want.SAVED) for value in carried)]
            earlier = inputs.keys() - self._capture.inputs
            ports = Ports(inputs, outputs, {}, at.source, {}, self._plan_options, (), earlier)
            ports = replace(ports, order=self._capture.order)
            self._programs.put(key, Program(nodes, ports, extents, numbers))
        return self._programs[key]
