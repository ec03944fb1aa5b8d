"""The collectives between replicas, in one forward or backward pass.

Each replica has a program of its own, and says in what order that needs weights and makes
gradients. Nearly always the orders are the same. A weight is then gathered one step ahead of its
use, and a gradient is averaged as soon as it is made:

    gather(w2) gather(w1) mm2' average(g2) gather(w0) mm1' average(g1) mm0' average(g0)

Where they differ, as after a branch that only some replicas took, all ranks gather what any needs
in one merged order, and average at the end.

With microbatches, each gathers the stored weights again, and averages its term of their gradients.
"""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, cast

import torch

from shardfuse.frontend.pytorch.data_parallel.replica import Replica
from shardfuse.frontend.pytorch.placed import Distribution, distribution_of, placed
from shardfuse.frontend.pytorch.tensor.replicas import (
    ERRANDS,
    Gradient,
    with_replica_axes,
    within_replica,
)
from shardfuse.ir.graph.layout import Layout
from shardfuse.multidevice.execution.agreement import lists_if_unlike
from shardfuse.multidevice.execution.executor import Executor

GATHER, AVERAGE, SHARE = "gather", "average", "share"
# Small gradients wait until they fill a bucket. Each bucket in flight holds its whole gradients.
LARGEST_BUCKETED_BYTES, BUCKET_BYTES, BUCKETS_IN_FLIGHT = 1 << 18, 1 << 22, 2
MOST_GATHERS_AHEAD = 8

Method = TypeVar("Method", bound=Callable[..., Any])
Finish = Callable[[], list[torch.Tensor]]
# A tensor's name, and the type in which it is gathered.
Wanted = tuple[str, torch.dtype]


class Held(NamedTuple):
    """One of the model's ShardedTensors."""

    tensor: torch.Tensor
    shape: tuple[int, ...]
    where: Distribution

    @staticmethod
    def of(tensor: torch.Tensor) -> Held:
        where = distribution_of(tensor)
        assert where is not None
        return Held(tensor, tuple(tensor.shape), where)

    @property
    def gathered(self) -> Layout:
        return within_replica(self.where.layout, self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.tensor.dtype.itemsize

    def zeros_in_replica(self, device: torch.device | str | None = None) -> torch.Tensor:
        shape = Distribution.of(self.gathered).local_shape(self.shape)
        return placed(self.tensor).local.new_zeros(shape, device=device)


@dataclass
class Pass:
    replica: Replica
    state: Mapping[str, torch.Tensor]
    # The name of the tensor that a program's handoff is for.
    name_of: Callable[[Any], str]
    # Has the ranks agree that they all make this pass. None if it needs no other replica.
    meet: Callable[[], None] | None
    # Shards that were cast for the forward, and serve its backward too.
    casts: dict[Wanted, torch.Tensor] = field(default_factory=dict)
    keeps_casts: bool = False
    # The tensors that the pass updates. All replicas then get the first one's.
    updated: Sequence[str] = ()
    # This replica's gradients so far, to which the pass adds. If it `averages`, it takes them.
    unaveraged: dict[str, torch.Tensor | None] = field(default_factory=dict)
    averages: bool = False
    gradient_dtype: torch.dtype | None = None
    # A forward's gradients are dropped unless the replicas are in step. The backward makes them.
    is_forward: bool = False


def _in_whole_job(method: Method) -> Method:
    """A program calls its Courier as a rank of the replica, which has other numbers."""

    @functools.wraps(method)
    def in_whole_job(traffic: Traffic, *arguments: Any) -> Any:
        with traffic._pass.replica.job.as_instance():
            return method(traffic, *arguments)

    return cast(Method, in_whole_job)


class Traffic:
    """The Courier of a pass. Afterwards, `averages` has this rank's shards of the gradients."""

    def __init__(self, of: Pass) -> None:
        self.averages: dict[str, torch.Tensor] = {}
        self._pass, self._errands = of, ERRANDS.own()
        self._is_in_step = True
        self._to_gather: deque[Wanted] = deque()
        self._needed: Counter[Wanted] = Counter()  # the fetches to come
        self._order: Sequence[tuple[bool, Any]] = ()
        self._served = 0  # of that order
        self._gathers: dict[Wanted, Finish] = {}
        self._to_average: Sequence[str] = ()
        self._to_share: Sequence[str] = ()
        self._bucket: dict[str, torch.Tensor] = {}
        self._buckets: deque[tuple[list[str], Finish]] = deque()

    @_in_whole_job
    def begin(self, order: Sequence[tuple[bool, Any]]) -> None:
        of = self._pass
        own = [
            (GATHER if is_fetch else AVERAGE, of.name_of(tag), str(tag[1]).removeprefix("torch."))
            for is_fetch, tag in order
            if is_fetch or of.averages
        ]
        made = {name for kind, name, _ in own if kind == AVERAGE}
        earlier = [name for name in of.unaveraged if name not in made] if of.averages else []
        own += [(AVERAGE, name, "") for name in earlier] + [(SHARE, x, "") for x in of.updated]
        everyones = self._agree(own)
        self._is_in_step = everyones is None
        merged = own if everyones is None else [step for steps in everyones for step in steps]
        self._needed, self._order = Counter(_gathers_among(own)), order
        gathers = _gathers_among(merged)
        if not self._is_in_step:
            gathers = list(dict.fromkeys(gathers))
            merged = [step for step in merged if step[0] != AVERAGE or not of.is_forward]
        self._to_gather += (x for x in gathers if self._held(x[0]).where.is_held())
        self._to_average, self._to_share = (
            list(dict.fromkeys(name for kind, name, _ in merged if kind == wanted))
            for wanted in (AVERAGE, SHARE)
        )

    @_in_whole_job
    def fetch(self, tag: Any) -> torch.Tensor:
        wanted = self._pass.name_of(tag), tag[1]
        self._served += 1
        while wanted not in self._gathers:
            self._start_gather()
        # A small weight's op is too short to hide a gather behind.
        while self._to_gather and len(self._gathers) <= MOST_GATHERS_AHEAD:
            ahead = (self._held(name) for name, dtype in self._gathers if (name, dtype) != wanted)
            is_large = any(held.nbytes > LARGEST_BUCKETED_BYTES for held in ahead)
            if is_large or self._to_gather[0] in self._gathers:
                break
            self._start_gather()
        whole = self._gathers.pop(wanted)()[0]
        self._needed[wanted] -= 1
        if self._needed[wanted] > 0 and not self._is_in_step:
            self._gathers[wanted] = lambda: [whole]
        return whole

    @_in_whole_job
    def deliver(self, tag: Any, local: torch.Tensor | None) -> None:
        of, name = self._pass, self._pass.name_of(tag)
        self._served += 1
        if of.is_forward and not self._is_in_step:
            return
        if local is not None and (earlier := of.unaveraged.get(name)) is not None:
            local = earlier.add_(local)
        elif local is not None and not (of.averages and self._is_in_step):
            # It may be narrower or expanded, and is added to.
            local = local.to(_wider(local.dtype, tag[1])).contiguous()
        of.unaveraged[name] = local
        if of.averages and self._is_in_step:
            self._average(name)

    @_in_whole_job
    def end(self) -> None:
        self._finish_gathers()
        for name in self._to_average:
            if name in self._pass.unaveraged or not self._is_in_step:
                self._average(name)
        self._start_bucket()
        while self._buckets:
            self._finish_bucket()
        for name, total in self.averages.items():
            self.averages[name] = total.to(self._pass.state[name].dtype)
        self._share()

    def abandon(self) -> None:
        """After a failure, takes part in what is left, as other replicas may be waiting for it."""
        for is_fetch, tag in self._order[self._served :]:
            if is_fetch:
                self.fetch(tag)
            else:
                self.deliver(tag, None)
        self.end()

    def _finish_gathers(self) -> None:
        self._needed.clear()
        while self._gathers or self._to_gather:
            if not self._gathers:
                self._start_gather()
            if self._gathers:
                self._gathers.pop(next(iter(self._gathers)))()

    def _held(self, name: str) -> Held:
        return Held.of(self._pass.state[name])

    def _agree(self, own: Sequence[Any]) -> list[Any] | None:
        if self._pass.meet is None:
            return None
        self._pass.meet()
        replica, purpose = self._pass.replica, "comparing the replicas' orders of collectives"
        return lists_if_unlike(replica.job, purpose, replica.stage, own)

    def _start(self, errand: Executor, inputs: Sequence[Any], names: Sequence[str]) -> Finish:
        finish = errand.start(inputs)
        if self._is_in_step:
            return finish
        # An errand may post more when it is finished, and replicas would do that in other orders.
        outputs = finish()
        return lambda: outputs

    def _start_gather(self) -> None:
        name, dtype = wanted = self._to_gather.popleft()
        tensor, shape, where = self._held(name)
        shard, of = placed(tensor).local.detach(), self._pass
        if dtype != shard.dtype:
            if (narrow := of.casts.pop(wanted, None)) is None:
                errand = self._errands.casting(shape, shard.dtype, where.layout, dtype)
                (narrow,) = self._start(errand, [shard], [name])()
            if of.keeps_casts:
                of.casts[wanted] = narrow
            shard = narrow
        finish = self._start(self._errands.gathering(shape, dtype, where.layout), [shard], [name])
        if self._needed[wanted] > 0:
            self._gathers[wanted] = finish
        else:
            finish()

    def _average(self, name: str) -> None:
        held, own = self._held(name), self._pass.unaveraged.pop(name, None)
        if not held.where.is_held():
            self.averages[name] = torch.empty_like(placed(held.tensor).local)
            return
        own = self._zeros(held) if own is None else own
        if held.nbytes > LARGEST_BUCKETED_BYTES:
            self._start_averaging({name: own})
            return
        if name in self._bucket:
            self._start_bucket()
        self._bucket[name] = own
        if sum(self._held(other).nbytes for other in self._bucket) >= BUCKET_BYTES:
            self._start_bucket()

    def _zeros(self, held: Held) -> torch.Tensor:
        return held.zeros_in_replica()

    def _start_bucket(self) -> None:
        if bucket := self._bucket:
            self._bucket = {}
            self._start_averaging(bucket)

    def _start_averaging(self, bucket: Mapping[str, torch.Tensor]) -> None:
        if len(self._buckets) == BUCKETS_IN_FLIGHT:
            self._finish_bucket()
        gradients, inputs = [], []
        for name, own in bucket.items():
            held = self._held(name)
            dtype, layout = _wider(own.dtype, held.tensor.dtype), held.where.layout
            travels_as = dtype if dtype.is_complex else self._pass.gradient_dtype or dtype
            types = dtype, travels_as, own.dtype
            gradients.append(Gradient(held.shape, held.gathered, layout, *types))
            inputs.append(with_replica_axes(own, layout))
        errand = self._errands.averaging(tuple(gradients))
        self._buckets.append((names := list(bucket), self._start(errand, inputs, names)))

    def _finish_bucket(self) -> None:
        names, finish = self._buckets.popleft()
        for name, average in zip(names, finish(), strict=True):
            if (total := self.averages.get(name)) is not None:
                average = total.to(torch.promote_types(total.dtype, torch.float32)).add_(average)
            self.averages[name] = average

    def _share(self) -> None:
        """Those of one type travel together, as a model may have hundreds of running means."""
        job = self._pass.replica.job
        groups: dict[Any, dict[str, torch.Tensor]] = defaultdict(dict)
        for name in self._to_share:
            tensor, _, where = self._held(name)
            if where.is_held() and self._pass.replica.count > 1:
                team = where.mesh.team(job.rank(), where.mesh.data_parallel)
                groups[team, tensor.dtype][name] = placed(tensor).local.data
        for (team, _), group in groups.items():
            self._broadcast(team, group)

    def _broadcast(self, team: tuple[int, ...], group: Mapping[str, torch.Tensor]) -> None:
        flat = torch.cat([local.flatten() for local in group.values()])
        self._pass.replica.job.broadcast(flat, team, "for the first replica's buffers")
        pieces = flat.split([local.numel() for local in group.values()])
        for local, piece in zip(group.values(), pieces, strict=True):
            local.copy_(piece.view_as(local))


def _gathers_among(steps: Sequence[Any]) -> list[Wanted]:
    return [(name, getattr(torch, dtype)) for kind, name, dtype in steps if kind == GATHER]


def _wider(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    return second if second.itemsize > first.itemsize else first
