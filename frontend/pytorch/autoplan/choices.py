"""The ways to arrange a cluster's devices, and a rough cost by which to pick some to plan."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from shardfuse.frontend.pytorch.autoplan.solver import Cut, cuts_over
from shardfuse.frontend.pytorch.autoplan.survey import Survey
from shardfuse.ir.graph.tensor_view import operands
from shardfuse.launch.transport import Kind
from shardfuse.limits import MAX_CHUNKS
from shardfuse.multidevice.cost import can_overlap, collective_seconds, link_of
from shardfuse.multidevice.diagnostics.estimate import Optimizer

_RECOMPUTED = (0, 0.25, 0.5, 0.75, 1)
_SHORTEST_SHARD = 16  # of a sequence
# Of a transfer that runs beside the work, the part that is waited for all the same.
_NEVER_HIDDEN = 0.15
_STEPS_AN_OP = 0.5
# With both passes in one program, pointwise results are kept that a backward would make again.
_KEPT_IN_MICROBATCHES = 2


class Batch(NamedTuple):
    rows: int
    length: int  # of the sequences that attention runs over, or 0


class Choice(NamedTuple):
    """The mesh has the axes pp, dp, cp and tp, in that order."""

    pp: int
    dp: int
    cp: int
    cut: Cut
    is_fsdp: bool
    is_by_sequence: bool  # whether tp cuts the sequence too, between the products
    has_experts_by_batch: bool  # whether dp cuts the experts
    recomputed: float  # the share of the blocks
    microbatches: int

    @property
    def sizes(self) -> dict[str, int]:
        return {"pp": self.pp, "dp": self.dp, "cp": self.cp, "tp": self.cut.ranks}

    @property
    def sharding(self) -> tuple[object, ...]:
        """All but the two ways of trading time for memory."""
        return self[:-2]

    def spares_more_than(self, other: Choice) -> bool:
        """If the other fits, this one is only slower. A pipeline's microbatches may also pay."""
        more = self.microbatches - other.microbatches
        has_more = self.recomputed >= other.recomputed and (more == 0 if self.pp > 1 else more >= 0)
        return has_more and self.sharding == other.sharding

    @property
    def stored_over(self) -> str:
        return "dp" if self.dp > 1 else "cp"

    def __str__(self) -> str:
        names = {"pp": "pipeline", "dp": "data", "cp": "context", "tp": "tensor"}
        if self.is_fsdp:
            names[self.stored_over] = "FSDP" if self.dp > 1 else "context with FSDP"
        if all(spec.entries == () for spec in self.cut.specs.values()):
            names["tp"] = "copies"
        parts = [
            " x ".join(f"{n} {names[x]}" for x, n in self.sizes.items() if n > 1) or "1 device"
        ]
        parts += ["sequence parallel"] * self.is_by_sequence
        parts += ["expert parallel"] * self.has_experts_by_batch
        parts += [f"{self.microbatches} microbatches"] * (self.microbatches > 1)
        return ", ".join(parts + [f"{self.recomputed:.0%} recomputed"] * bool(self.recomputed))


class Rough(NamedTuple):
    seconds: float
    nbytes: float


class _Totals(NamedTuple):
    """The bytes that a Cut leaves on a rank."""

    weights: float
    trained: float
    experts: float
    recomputable: float
    kept: float  # of the other saved activations
    largest: float
    whole: float  # of all those, the ones that the Cut does not shard


class Choices:
    def __init__(self, survey: Survey, batch: Batch, optimizer: Optimizer | None) -> None:
        self._survey, self._batch, self._optimizer = survey, batch, optimizer or Optimizer(0, 0)
        self._cuts, self._totals = cache(self._cuts_over), cache(self._totals_of)
        self.stages = cache(survey.stages)
        self._work = sum(map(survey.seconds, survey.exprs))
        self._keys = sum(survey.nbytes(x) for e in survey.attentions for x in operands(e)[1:3])

    def of(self, devices: int) -> dict[Choice, Rough]:
        """Tensor parallelism only leaves a host if nothing else will use all the devices."""
        divisors = [n for n in range(1, devices + 1) if not devices % n]
        near = [n for n in divisors if n <= self._survey.cluster.devices_per_host]
        found = list(self._all(devices, near, divisors))
        found = found or list(self._all(devices, divisors, divisors))
        return {choice: self.rough(choice) for choice in found}

    def _all(self, devices: int, teams: list[int], divisors: list[int]) -> Iterator[Choice]:
        survey, (rows, length) = self._survey, self._batch
        may_loop = not survey.has_breaks and (survey.has_loss or not survey.has_backward)
        for tp, pp, cp in itertools.product(teams, divisors, divisors):
            dp, rest = divmod(devices, tp * pp * cp)
            if rest or dp > rows or (cp > 1 and length < cp * _SHORTEST_SHARD):
                continue
            if pp > 1 and (pp > len(survey.weights) or len({*self.stages(pp)[0].values()}) < pp):
                continue
            share = 0 if rows % dp or not may_loop else rows // dp
            counts = [n for n in range(2, min(share, MAX_CHUNKS) + 1) if not share % n]
            for cut in self._cuts(tp):
                yield from itertools.starmap(Choice, itertools.product(
                    [pp], [dp], [cp], [cut],
                    _either(dp * cp > 1),
                    _either(tp > 1 and length >= cp * tp),
                    _either(dp > 1 and bool(survey.experts)),
                    _RECOMPUTED if self._totals(cut).recomputable else [0],
                    [1, *counts],
                ))  # fmt: skip

    def _cuts_over(self, ranks: int) -> list[Cut]:
        """The quickest, and one that will spend as much time again to spare the weights' memory."""
        survey, cluster = self._survey, self._survey.cluster
        price = (1 + self._optimizer.moved) / cluster.memory_rate
        if survey.has_backward and ranks < cluster.devices:
            price += 2 * _NEVER_HIDDEN / cluster.host_all_reduce_bandwidth
        nbytes = sum(map(survey.nbytes, survey.weights)) or 1
        thrifty = price + 3 * self._work * ranks / cluster.devices / nbytes
        return cuts_over(survey, ranks, (price, thrifty)[: 1 + (ranks > 1)])

    def _totals_of(self, cut: Cut) -> _Totals:
        survey, weights, saved = self._survey, cut.weight_bytes, cut.saved_bytes
        inside = sum(nbytes for x, nbytes in saved.items() if survey.is_inside_a_block(x))
        return _Totals(
            sum(weights.values()),
            sum(nbytes for name, nbytes in weights.items() if survey.trains(name)),
            sum(weights[name] for name in survey.experts),
            inside,
            sum(saved.values()) - inside,
            max(saved.values(), default=0),
            sum(nbytes for x, nbytes in saved.items() if nbytes == survey.nbytes(x)),
        )

    def rough(self, choice: Choice) -> Rough:
        return Rough(self._seconds(choice), self._nbytes(choice))

    def _seconds(self, choice: Choice) -> float:
        survey, cluster, cut = self._survey, self._survey.cluster, choice.cut
        pp, dp, cp, count = choice.pp, choice.dp, choice.cp, choice.microbatches
        totals, stage = self._totals(cut), self.stages(pp)[1]
        share = stage * math.ceil(self._batch.rows / dp) / self._batch.rows / cp
        passes = (3 if survey.has_backward else 1) + choice.recomputed
        weights, trained = totals.weights / pp, totals.trained / pp
        rereading = count * passes * weights + 3 * (count - 1) * trained
        work = cut.computing * share * passes + rereading / cluster.memory_rate
        work += (cut.moving * share + cut.latencies * stage * count) * (1 + choice.recomputed / 2)
        host = len(survey.exprs) * _STEPS_AN_OP * passes * count * stage * cluster.launch_seconds
        work = max(work, host) if cluster.is_gpu else work + host
        team = tuple(range(0, dp * cp * cut.ranks, cut.ranks))
        if choice.has_experts_by_batch:
            weights, trained = (max(x - totals.experts / pp, 0) for x in (weights, trained))
        if choice.is_fsdp:
            traffic = count * ((1 + survey.has_backward) * weights + trained)
        else:
            traffic = 2 * trained
        beside = collective_seconds(cluster, Kind.all_gather, team, traffic)
        beside += collective_seconds(
            cluster, Kind.all_gather, team[:cp], passes * self._keys * share * cp / cut.ranks
        )
        if can_overlap(cluster, link_of(cluster, team)):
            beside = max(beside - work, 0) + _NEVER_HIDDEN * beside
        stepping = (
            self._optimizer.moved * self._stored(choice, totals.trained) / cluster.memory_rate
        )
        return (work + beside) * (count + pp - 1) / count + stepping

    def _nbytes(self, choice: Choice) -> float:
        totals, pp, count = self._totals(choice.cut), choice.pp, choice.microbatches
        held = self._stored(choice, totals.weights + (1 + self._optimizer.state) * totals.trained)
        saved = totals.kept + totals.recomputable * (1 - choice.recomputed)
        saved *= _KEPT_IN_MICROBATCHES if count > 1 else 1
        if choice.is_by_sequence:
            saved *= 1 - (1 - 1 / choice.cut.ranks) * totals.whole / (
                totals.kept + totals.recomputable or 1
            )
        block = totals.recomputable / (len(self._survey.blocks) or 1)
        working = max(totals.largest, block * (bool(choice.recomputed) + 0.3))
        # A sum over the microbatches is not all-reduced in place.
        held += (
            totals.trained / pp * (count > 1 and choice.dp * choice.cp > 1 and not choice.is_fsdp)
        )
        in_passing = (saved / pp * min(pp, count) + working) / (choice.dp * choice.cp * count)
        return held + max(in_passing, self._of_embeddings(choice))

    def _of_embeddings(self, choice: Choice) -> float:
        """An embedding's gradient is summed in a whole table, or else from the whole batch."""
        survey, cut = self._survey, choice.cut
        if choice.dp * choice.cp == 1 and not choice.is_by_sequence:
            return 0
        tables = {name: cut.weight_bytes[name] for name in survey.lookups}
        return max((min(survey.lookups[x], 2 * tables[x]) for x in tables), default=0)

    def _stored(self, choice: Choice, nbytes: float) -> float:
        """A rank's part of what grows with the weights."""
        totals, ranks = self._totals(choice.cut), choice.sizes[choice.stored_over]
        cut = 1 if choice.is_fsdp else choice.has_experts_by_batch * totals.experts / totals.weights
        return nbytes / choice.pp * (1 - cut * (1 - 1 / ranks))


def _either(may_be_true: bool) -> tuple[bool, ...]:
    return (False, True) if may_be_true else (False,)
