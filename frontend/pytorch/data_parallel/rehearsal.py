"""What `explain` and `estimate` make of the collectives between replicas."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from shardfuse.frontend.pytorch.data_parallel.traffic import Finish, Held, Pass, Traffic
from shardfuse.multidevice.diagnostics.explain import Plan
from shardfuse.multidevice.diagnostics.playback import Player
from shardfuse.multidevice.diagnostics.reports import CollectiveReport, Report
from shardfuse.multidevice.execution.executor import Executor


class _TrafficInStep(Traffic):
    """A pass with no data, in which all replicas are in step."""

    def _agree(self, own: Sequence[Any]) -> None:
        return None

    def _zeros(self, held: Held) -> torch.Tensor:
        return held.zeros_in_replica("meta")


class PlayedTraffic(_TrafficInStep):
    """A Player runs its errands, and sees for how long it keeps each tensor."""

    def __init__(self, of: Pass, player: Player) -> None:
        super().__init__(of)
        self._player = player
        self._known: dict[Executor, Plan] = {}

    def _start(self, errand: Executor, inputs: Sequence[Any], names: Sequence[str]) -> Finish:
        if errand not in self._known:
            self._known[errand] = errand.explain(inputs)
        call = self._known[errand]._call
        assert call is not None
        return self._player.start(call.part(self._pass.replica.job.rank()), inputs)

    def _broadcast(self, team: tuple[int, ...], group: Mapping[str, torch.Tensor]) -> None:
        self._player.broadcast(team, sum(x.nbytes for x in group.values()))


class RehearsedTraffic(_TrafficInStep):
    """Lists what a pass would do."""

    def __init__(self, of: Pass) -> None:
        super().__init__(of)
        self._reports: list[Report] = []
        self._known: dict[Executor, tuple[Sequence[Report], list[torch.Tensor]]] = {}

    def take_reports(self) -> list[Report]:
        taken, self._reports = self._reports, []
        return taken

    def _start(self, errand: Executor, inputs: Sequence[Any], names: Sequence[str]) -> Finish:
        if errand not in self._known:
            given = [x.to("meta") for x in inputs]
            self._known[errand] = errand.explain(given).steps, errand.outputs_without_data(given)
        steps, outputs = self._known[errand]
        for step in steps:
            if isinstance(step, CollectiveReport):
                step = replace(step, cause=f"{step.cause}, for {_listed(names)}")
            self._reports.append(step)
        return lambda: outputs

    def _broadcast(self, team: tuple[int, ...], group: Mapping[str, torch.Tensor]) -> None:
        mesh = self._held(next(iter(group))).where.mesh
        axes, nbytes = (
            map(mesh.axis_name, mesh.data_parallel),
            sum(x.nbytes for x in group.values()),
        )
        cause = f"the first replica's values, for {_listed(list(group))}"
        self._reports.append(CollectiveReport("broadcast", tuple(axes), nbytes, cause, True))


def _listed(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"a bucket of {len(names)}, from {names[0]} on"
