"""Turns a rank's compute groups into steps. A group that is like an earlier one takes its steps."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from shardfuse.dump import Dumper
from shardfuse.ir.formats.printer import print_math
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.tensor_view import TensorView, tensors
from shardfuse.ir.graph.values import Expr
from shardfuse.multidevice.host.localize import Localizer
from shardfuse.multidevice.host.verify import verify_local
from shardfuse.runtime.scheduling.lowered import Lowered, wiring
from shardfuse.runtime.scheduling.schedule import Schedule, schedule
from shardfuse.runtime.scheduling.steps import View
from shardfuse.segmenter import SegmentCandidateFinderOptions, SegmentedGroup
from shardfuse.segmenter.search import Log


class _First(NamedTuple):
    """The first group of a form."""

    schedule: Schedule
    tensors: Sequence[TensorView]  # global ones, in the order of `wiring`
    buffers: Sequence[TensorView]  # of its inputs
    origins: Mapping[str, int]  # by a local tensor's name, the place of the Expr that it serves


class Computations:
    """`views` has, by name, the shards that the rank has so far."""

    def __init__(
        self,
        localizer: Localizer,
        views: Mapping[str, View],
        options: SegmentCandidateFinderOptions,
        log: Log | None,
        dump: Dumper,
        verify: bool,
    ) -> None:
        self.sources: dict[str, str] = {}
        self._localizer, self._views, self._dump, self._verify = localizer, views, dump, verify
        self._schedule = partial(schedule, options=options, log=log, lowered=Lowered())
        self._shows_each = log is not None or "fusion_ir_presched" in dump.names
        self._firsts: dict[Hashable, _First] = {}

    def of_group(self, group: SegmentedGroup) -> Schedule:
        form, own = self._localizer.form(group)
        given = [self._views[x.name].placement for x in group.inputs if self._localizer.holds(x)]
        links, buffers = wiring(at.buffer for at in given)
        placed = ((at.strides, at.offset, at.buffer.data_type, at.buffer.extents) for at in given)
        if (first := self._firsts.get(key := (form, links, *placed))) and not self._shows_each:
            return self._like(first, group.exprs, own, buffers)
        made = self.of_local(local := self._localizer.localize(group))
        places = {id(expr.source): place for place, expr in enumerate(group.exprs)}
        origins = {
            x.outputs[0].name: places[id(x.source)] for x in local.recorded if not x.is_scalar
        }
        self._firsts[key] = _First(made, own, buffers, origins)
        return made

    def of_local(self, local: Fusion) -> Schedule:
        self._dump("fusion_ir_presched", partial(print_math, local))
        if self._verify:
            verify_local(local)
        self.sources.update({expr.outputs[0].name: expr.source for expr in local.recorded})
        placements = {x.name: self._views[x.name].placement for x in tensors(local.inputs())}
        return self._schedule(local, placements)

    def _like(
        self,
        first: _First,
        exprs: Sequence[Expr],
        own: Sequence[TensorView],
        buffers: Sequence[TensorView],
    ) -> Schedule:
        counterparts = dict(zip(first.buffers, buffers, strict=True))
        names = {theirs.name: ours.name for theirs, ours in zip(first.tensors, own, strict=True)}

        def renamed(tensor: TensorView) -> TensorView:
            """A rewrite may have copied the first one's tensors, or added some."""
            if (made := counterparts.get(tensor)) is None:
                made = counterparts[tensor] = self._localizer.another(
                    tensor, names.get(tensor.name)
                )
                names[tensor.name] = made.name
            return made

        steps, outputs = first.schedule
        made = [step.renamed(renamed) for step in steps], [x.renamed(renamed) for x in outputs]
        origins = first.origins.items()
        self.sources.update({names[x]: exprs[place].source for x, place in origins if x in names})
        return made
