"""A Fusion's plans on one rank.

A global plan serves all sizes within its guards, and has a host program for each pattern of input
strides and each choice of the segmenter's rules.
"""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import NamedTuple

import torch

from shardfuse.cache import Cache
from shardfuse.dump import NO_DUMPS, Dumper
from shardfuse.ir.extent import Sizes
from shardfuse.ir.formats.printer import print_fusion
from shardfuse.ir.formats.serialization import digest
from shardfuse.ir.graph.computed_sizes import inputs_of
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import check_sharding
from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.ir.ops import ASSIGN, SEED
from shardfuse.ir.transforms.concretize import concretize
from shardfuse.ir.transforms.repeats import Repeat
from shardfuse.ir.transforms.root_domain import with_plain_views
from shardfuse.limits import MAX_OPS, MAX_TENSOR_RANK, check_limit, check_mesh_size
from shardfuse.multidevice.decomposition.experts import busiest_row_counts, even_row_counts
from shardfuse.multidevice.diagnostics.dumps import python_definition
from shardfuse.multidevice.diagnostics.explain import Plan, describe
from shardfuse.multidevice.diagnostics.playback import Call, Part, unlike_ranks
from shardfuse.multidevice.diagnostics.reports import Reporter
from shardfuse.multidevice.execution.arguments import (
    ArgumentReader,
    Arguments,
    KnownSizes,
    size_symbols,
    typical_arguments,
)
from shardfuse.multidevice.execution.sharding import check_ranks
from shardfuse.multidevice.global_plan import GlobalPlan
from shardfuse.multidevice.handoffs import Rehearsal
from shardfuse.multidevice.host.emit import EmittedProgram
from shardfuse.multidevice.host.projection import project
from shardfuse.multidevice.plan_options import PlanOptions
from shardfuse.options import Options, read_options
from shardfuse.progress import progress
from shardfuse.runtime.cpu.backend import CpuBackend
from shardfuse.runtime.cuda.backend import gpu_of
from shardfuse.runtime.scheduling.prepare import PROCESSORS
from shardfuse.runtime.scheduling.schedule import Schedulers
from shardfuse.segmenter import (
    SegmentCandidateFinder,
    SegmentCandidateFinderOptions,
    SegmentedFusion,
)

MAX_PLANS, MAX_PROGRAMS = 32, 64


class Request(NamedTuple):
    """One call on one rank."""

    arguments: Arguments
    rank: int
    options: Options
    dump: Dumper


@dataclass(eq=False)
class Planned:
    plan: GlobalPlan
    plan_options: PlanOptions
    programs: Cache[Hashable, EmittedProgram] = field(default_factory=lambda: Cache(MAX_PROGRAMS))

    def local_sizes(self, arguments: Arguments, processors: int) -> dict[str, int]:
        """A value for every symbol of a host program."""
        row_counts = even_row_counts(self.plan.countings, arguments.sizes)
        first_steps = {loop.index: loop.steps[0] for loop in self.plan.loops}
        sizes = arguments.sizes | arguments.stride_values | row_counts | first_steps
        return sizes | {str(PROCESSORS): processors}

    def describe(
        self, emitted: EmittedProgram, request: Request, courier: Rehearsal | None = None
    ) -> Plan:
        device = request.arguments.device or torch.device("cpu")
        gpu = gpu_of(device)
        processors = gpu.multiprocessors if device.type == "cuda" else CpuBackend.processors
        sizes = self.local_sizes(request.arguments, processors)
        fusion = self.plan.segmented.fusion

        @cache
        def part(rank: int) -> Part:
            program, segmented = emitted.program, self.plan.segmented
            if rank != request.rank:
                dense = [None] * len(request.arguments.strides)
                rules = SegmentCandidateFinderOptions(rules_off=request.options.rules_off)
                program = project(segmented, rank, dense, self.plan_options, rules, None)
            busiest = sizes | busiest_row_counts(self.plan.countings, sizes)
            return Part(program, busiest, Reporter(fusion, program, busiest, gpu))

        size = 1 + max((max(mesh.ranks) for mesh in self.plan.meshes), default=0)
        ranks = partial(unlike_ranks, fusion, self.plan.meshes)
        call = Call(part, ranks, size, self.plan_options.cluster)
        return describe(fusion, emitted.program, request.rank, sizes, gpu, courier, call)


class Planner:
    def __init__(
        self,
        source: Fusion | SegmentedFusion,
        segmenter_options: SegmentCandidateFinderOptions | None,
        fetched: Collection[int] = (),
        repeats: Sequence[Repeat] = (),
    ) -> None:
        self._source, self._fetched, self._repeats = source, fetched, repeats
        self._segmenter_options = segmenter_options or SegmentCandidateFinderOptions()
        _check_limits(given := source if isinstance(source, Fusion) else source.fusion, repeats)
        self.fusion = with_plain_views(given)
        # The user's line by which reports name this fusion.
        self.origin = next((expr.source for expr in reversed(given.exprs())), "no op")
        self.meshes = {
            t.mesh: t.name for t in reversed(self.fusion.tensors()) if t.mesh is not None
        }
        # The scalar inputs among these bear on sizes.
        computed_from = (scalar.name for scalar in inputs_of(self.fusion.computed_sizes))
        self.size_symbols = size_symbols(self.fusion).union(computed_from)
        targets = {expr.inputs[1] for expr in self.fusion.exprs() if expr.op is ASSIGN}
        self.updated = [n for n, value in enumerate(self.fusion.inputs()) if value in targets]
        self.seeds = [expr for expr in self.fusion.exprs() if expr.op is SEED]
        self._kept: Cache[Planned, None] = Cache(MAX_PLANS)
        self._reader: ArgumentReader | None = None

    def read(
        self, inputs: Sequence[object], rank: int, job_size: int, known: KnownSizes
    ) -> Arguments:
        if self._reader is None:
            for mesh, name in self.meshes.items():
                check_ranks(mesh, job_size, name)
            self._check_shardings()
            self._reader = ArgumentReader(self.fusion, rank, self._fetched)
        return self._reader.read(inputs, known)

    def preview(self, rank: int | None = None) -> tuple[EmittedProgram, Plan]:
        """With no inputs and no job, for a rank: by default, the first one of the first mesh."""
        self._check_shardings()
        if rank is None:
            rank = next((t.mesh.ranks[0] for t in self.fusion.tensors() if t.mesh is not None), 0)
        request = Request(typical_arguments(self.fusion), rank, read_options(), NO_DUMPS)
        planned = self.plan(request.arguments.sizes, PlanOptions(), NO_DUMPS)
        emitted = self.program(planned, request)
        return emitted, planned.describe(emitted, request)

    def plan(self, sizes: Sizes, plan_options: PlanOptions, dump: Dumper) -> Planned:
        """A new plan is forgotten unless it is `keep`-ed."""
        for planned in self._kept:
            if planned.plan_options == plan_options and planned.plan.serves(sizes):
                return planned
        dump("python_definition", partial(python_definition, self._source))
        notes = "".join(f"{repeat}\n" for repeat in self._repeats)
        dump("fusion_ir_original", lambda: notes + print_fusion(self.fusion))
        if isinstance(self._source, Fusion):
            verify = read_options().verify
            with progress("planning"):
                plan = GlobalPlan.make(
                    self.fusion, sizes, plan_options, dump, verify, self._repeats
                )
        else:
            plan = GlobalPlan.following(self._source)
            dump("fusion_ir", partial(print_fusion, plan.segmented.fusion))
        dump("segmented_fusion", plan.segmented.__str__)
        return Planned(plan, plan_options)

    def keep(self, planned: Planned) -> None:
        """Only for a plan that all ranks have, or they would come to plan at different sizes."""
        self._kept.put(planned, None)

    def program(self, planned: Planned, request: Request) -> EmittedProgram:
        arguments, rank, options, dump = request
        key = (arguments.strides, options.rules_off)
        if key not in planned.programs:
            segmented, rules = planned.plan.segmented, self._rules(options)
            with progress("planning kernels"), dump.lines("segmenter_logging") as log:
                program = project(
                    segmented, rank, arguments.strides, planned.plan_options, rules, log, dump,
                    options.verify,
                )  # fmt: skip
                planned.programs.put(key, emitted := EmittedProgram(program))
            dump("host_ir", program.__str__)
            dump("host_ir_lowering", lambda: emitted.source)
            if not dump.names.isdisjoint(("cpu_kernel", "cuda_kernel")):
                plan = planned.describe(emitted, request)
                sources = dict.fromkeys(kernel.cpu_source for kernel in plan.kernels)
                dump("cpu_kernel", lambda: "\n".join(sources))
                dump("cuda_kernel", lambda: plan.cuda_source)
        return planned.programs[key]

    def segment(self, request: Request, plan_options: PlanOptions) -> SegmentedFusion:
        """Into compute and communication; or, with no mesh, into kernels for row-major inputs."""
        if not isinstance(self._source, Fusion):
            return self._source
        sizes, options, dump = request.arguments.sizes, request.options, request.dump
        if self.meshes:
            segmented = self.plan(sizes, plan_options, dump).plan.segmented
        else:
            concrete, _ = concretize(self.fusion, sizes)
            with dump.lines("segmenter_logging") as log:
                segmented = SegmentCandidateFinder.segment(
                    concrete, None, self._rules(options), can_merge=Schedulers({}), log=log
                )
        segmented.origin = digest(self._source)
        return segmented

    def _check_shardings(self) -> None:
        checked: dict[object, TensorView] = {}  # layers' weights share their forms
        for tensor in self.fusion.tensors():
            if checked.setdefault(tensor.form or tensor, tensor) is tensor:
                self.fusion.require(check_sharding(tensor))

    def _rules(self, options: Options) -> SegmentCandidateFinderOptions:
        chosen = self._segmenter_options
        return replace(chosen, rules_off=options.rules_off.union(chosen.rules_off))


def _check_limits(fusion: Fusion, repeats: Sequence[Repeat]) -> None:
    count = len(fusion.recorded) + sum(repeat.left_out * repeat.ops for repeat in repeats)
    check_limit("the fusion", count, MAX_OPS, "ops", "cut it into several")
    for tensor in fusion.tensors():
        check_limit(tensor.name, tensor.ndim, MAX_TENSOR_RANK, "dimensions", "merge some of them")
        if tensor.mesh is not None:
            check_mesh_size(tensor.mesh.size)
