"""`autoplan`: plans the choices that look best, and takes the one with the best estimate.

Each estimate corrects the rough costs of the choices that are like its own. The search counts ops,
and never seconds, so every rank ends at the same plan.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from shardfuse.errors import InputError, LimitError, ShardfuseError
from shardfuse.frontend.pytorch.api.modules import parallelize
from shardfuse.frontend.pytorch.autoplan.choices import Choice, Choices, Rough
from shardfuse.frontend.pytorch.autoplan.survey import Survey, on_meta
from shardfuse.frontend.pytorch.autoplan.writing import (
    Arrangement,
    Entry,
    arranged,
    as_python,
    batch_of,
    in_order,
)
from shardfuse.frontend.pytorch.placed import distribution_of, named_state
from shardfuse.launch.job import Job
from shardfuse.limits import MAX_MESH_SIZE
from shardfuse.multidevice import DeviceMesh
from shardfuse.multidevice.cluster import Cluster
from shardfuse.multidevice.diagnostics.estimate import (
    COLLECTIVES,
    Estimate,
    in_time,
    optimizer_named,
)
from shardfuse.multidevice.diagnostics.reports import in_units
from shardfuse.multidevice.execution.dry_run import DryRun
from shardfuse.progress import progress
from shardfuse.runtime.torch_private import tree_map_only

# The forward's ops, over all the plans that are made.
_OPS_PLANNED, _FEWEST_PLANS, _MOST_PLANS = 15_000, 2, 16
_SPARE_PLANS = 4  # beyond those, while nothing fits
# A choice is planned unless it looks this many times as slow as the best so far.
_WORTH_A_LOOK = 1.15
# Of plans this close, the one with the fewest waits wins, as real ranks also wait for late ones.
_A_TIE = 1.02
# Of a device's memory. The rest is for the allocator's gaps, unless no plan leaves that much.
_COMFORTABLE = 0.9


@dataclass(frozen=True, repr=False)
class AutoPlan:
    """For `parallelize(module, mesh, plan, **options)`. Printed, it is Python to paste and edit."""

    mesh: DeviceMesh
    plan: dict[str, Entry]
    options: dict[str, Any]
    estimate: Estimate
    summary: str
    # The others that were planned, each with why it lost.
    runners_up: Sequence[tuple[str, str]] = field(compare=False)

    def __repr__(self) -> str:
        code = as_python(Arrangement(self.mesh, self.plan, self.options))
        others = [f"#   {choice}: {why}" for choice, why in self.runners_up]
        heading = ["", "# Runners-up:"] if others else []
        return "\n".join(
            [f"# {self.summary}", f"# {self.estimate.heading}", *code, *heading, *others]
        )


def autoplan(
    module: nn.Module,
    args: Sequence[Any] | torch.Tensor,
    kwargs: Mapping[str, Any] | None = None,
    *,
    cluster: Cluster,
    optimizer: str | None = None,
) -> AutoPlan:
    """For calls like `module(*args, **kwargs)`, with the whole batch, in the present grad mode."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"autoplan takes a torch.nn.Module, not {module!r}")
    if not isinstance(cluster, Cluster):
        raise TypeError(f"expected a Cluster, such as Cluster.h100(8), not {cluster!r}")
    if any(map(distribution_of, named_state(module).values())):
        raise InputError("this module is sharded already; give autoplan the one it was made from")
    given = (args,) if isinstance(args, torch.Tensor) else tuple(args), dict(kwargs or {})
    args, kwargs = tree_map_only(torch.Tensor, lambda x: x if x.is_cpu else x.to("meta"), given)
    with progress("choosing a plan") as show, ExitStack() as stack:
        if torch.is_autocast_enabled("cuda"):  # meta tensors are captured as a CPU's
            stack.enter_context(torch.autocast("cpu", torch.get_autocast_dtype("cuda")))
        search = _Search(on_meta(module), args, kwargs, cluster, optimizer)
        for number, choice in enumerate(search.worth_planning(), 1):
            with progress(f"choosing a plan: trying {choice}"):
                search.plan(choice)
            show(f"choosing a plan: {number} planned")
        return search.result()


class _Search:
    def __init__(
        self, module: nn.Module, args: Any, kwargs: Any, cluster: Cluster, optimizer: str | None
    ) -> None:
        self._args, self._kwargs, self._cluster, self._optimizer = args, kwargs, cluster, optimizer
        known = optimizer_named(optimizer)
        with _dry_run(1, cluster):
            self._survey = survey = Survey.of(module, args, kwargs, cluster)
        self._given = in_order(module, args, kwargs)
        self._choices = Choices(survey, batch_of(survey, self._given), known)
        self._rough = self._choices.of(cluster.devices)
        self.budget = min(max(_OPS_PLANNED // (len(survey.exprs) or 1), _FEWEST_PLANS), _MOST_PLANS)
        self._estimates: dict[Choice, Estimate] = {}
        self._failures: dict[Choice, ShardfuseError] = {}
        self._arrangements: dict[Choice, Arrangement] = {}

    def worth_planning(self) -> Iterator[Choice]:
        """While nothing fits, the last ones are the leanest."""
        limit = _COMFORTABLE * self._cluster.memory_bytes
        for left in range(self.budget, -_SPARE_PLANS, -1):
            fitting = {x: y.seconds for x, y in self._estimates.items() if y.peak_bytes <= limit}
            if fitting and left <= 0:
                return
            best, rest = min(fitting.values(), default=math.inf), self._open(fitting)
            likely = [x for x, y in rest.items() if y.nbytes <= limit]
            if likely and left > -2:
                choice = min(likely, key=lambda x: rest[x].seconds)
                if rest[choice].seconds > _WORTH_A_LOOK * best:
                    return
            elif fitting or not rest:
                return
            else:
                choice = min(rest, key=lambda x: rest[x].nbytes)
                if any(x.peak_bytes <= 0.9 * rest[choice].nbytes for x in self._estimates.values()):
                    return
            yield choice

    def plan(self, choice: Choice) -> None:
        stage_of = self._choices.stages(choice.pp)[0]
        own = self._arrangements[choice] = arranged(choice, self._survey, self._given, stage_of)
        try:
            with _dry_run(self._cluster.devices, self._cluster):
                parallel: Any = parallelize(self._survey.module, own.mesh, own.plan, **own.options)
                plan = parallel.explain(*self._args, **self._kwargs)
                self._estimates[choice] = plan.estimate(self._cluster, self._optimizer)
        except ShardfuseError as error:
            self._failures[choice] = error.with_traceback(None)

    def result(self) -> AutoPlan:
        estimates, memory = self._estimates, self._cluster.memory_bytes
        if not estimates:
            raise next(iter(self._failures.values()))

        def standing(choice: Choice) -> tuple[bool, bool, float]:
            own = estimates[choice]
            return not own.fits, own.peak_bytes > _COMFORTABLE * memory, own.seconds

        first, *_ = others = sorted(estimates, key=standing)
        if not estimates[first].fits:
            raise self._nothing_fits()
        *leader, seconds = standing(first)
        tied = (x for x in others if standing(x) <= (*leader, _A_TIE * seconds))
        others.remove(best := min(tied, key=lambda x: _waits(estimates[x])))
        lost = [(str(x), _why_it_lost(estimates[x], estimates[best])) for x in others]
        lost += ((str(x), " ".join(str(error).split())) for x, error in self._failures.items())
        return AutoPlan(*self._arrangements[best], estimates[best], str(best), lost)

    def _open(self, fitting: Collection[Choice]) -> dict[Choice, Rough]:
        """Those that may still win, with their corrected costs."""
        failed = {choice.sharding for choice in self._failures}
        errors = {x: _error(own, self._rough[x]) for x, own in self._estimates.items()}
        usual = Rough(*map(statistics.median_low, zip(*errors.values() or [(1, 0)], strict=True)))
        by_kind = {(x.sharding, x.microbatches > 1): error for x, error in errors.items()}
        return {
            x: _corrected(rough, by_kind.get((x.sharding, x.microbatches > 1), usual))
            for x, rough in self._rough.items()
            if x not in self._estimates and x.sharding not in failed
            if not any(map(x.spares_more_than, fitting))
        }

    def _nothing_fits(self) -> LimitError:
        cluster = self._cluster
        leanest = min(self._estimates, key=lambda choice: self._estimates[choice].peak_bytes)
        own = self._estimates[leanest]
        needs = ", ".join(f"{in_units(n)} for {role}" for role, n in own.bytes_by_role.items())
        enough = self._enough_devices(own.peak_bytes / (self._rough[leanest].nbytes or 1))
        remedy = (
            f"About {enough} devices would do; or use"
            if enough
            else "More devices will not do; use"
        )
        return LimitError(
            f"no plan fits {cluster.devices} device(s) of {in_units(cluster.memory_bytes)}. The "
            f"leanest ({leanest}) needs {in_units(own.peak_bytes)} on a device: {needs}. {remedy} "
            "a smaller batch, a narrower dtype or devices with more memory"
        )

    def _enough_devices(self, correction: float) -> int | None:
        devices, before = self._cluster.devices, math.inf
        while (devices := 2 * devices) <= MAX_MESH_SIZE:
            least = correction * min(x.nbytes for x in self._choices.of(devices).values())
            if least <= _COMFORTABLE * self._cluster.memory_bytes:
                return devices
            if least > 0.95 * before:
                break
            before = least
        return None


def _waits(estimate: Estimate) -> int:
    return max(sum(x.kind == COLLECTIVES for x in own.device) for own in estimate.timelines)


def _error(found: Estimate, guessed: Rough) -> Rough:
    """Of the memory that a rough cost misses, some is fixed, and some shrinks with the rest."""
    missed = (found.peak_bytes - guessed.nbytes) / math.sqrt(guessed.nbytes or 1)
    return Rough(found.seconds / (guessed.seconds or 1), missed)


def _corrected(rough: Rough, error: Rough) -> Rough:
    return Rough(
        rough.seconds * error.seconds, rough.nbytes + error.nbytes * math.sqrt(rough.nbytes)
    )


def _why_it_lost(own: Estimate, best: Estimate) -> str:
    needs = f"{in_time(own.seconds)} and {in_units(own.peak_bytes)}"
    if not own.fits:
        return f"{needs}, which does not fit"
    if own.seconds < best.seconds <= _A_TIE * own.seconds and _waits(own) > _waits(best):
        return f"{needs}, but it waits for other ranks more often"
    if own.seconds < best.seconds:
        return f"{needs}, which leaves too little memory to spare"
    more = {x: n - best.seconds_by_kind.get(x, 0) for x, n in own.seconds_by_kind.items()}
    kind = max(more, key=more.__getitem__)
    return (
        f"{needs}, with {in_time(more[kind])} more for {kind}" if more[kind] else f"{needs}, a tie"
    )


@contextmanager
def _dry_run(devices: int, cluster: Cluster) -> Iterator[None]:
    with DryRun(Job("dry run", 0, devices, 0, 1), lambda plan: None, cluster).as_instance():
        yield
