"""Runs a Fusion on this rank. One device is a mesh of one, and takes the same path."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

import torch

from shardfuse.cache import Cache
from shardfuse.errors import InputError
from shardfuse.garbage import collector_paused
from shardfuse.ir.formats.printer import print_fusion
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import layout_of
from shardfuse.ir.ops.attrs import SeedAttrs
from shardfuse.ir.transforms.repeats import Repeat
from shardfuse.launch.communicator import Communicator
from shardfuse.multidevice.cluster import nominal_cluster
from shardfuse.multidevice.diagnostics.dumps import fusion_arguments, launch_parameters
from shardfuse.multidevice.diagnostics.explain import Plan
from shardfuse.multidevice.diagnostics.profiler import OBSERVERS, Stopwatch
from shardfuse.multidevice.execution.agreement import Agreement, Agreements, announce_failure
from shardfuse.multidevice.execution.arguments import KnownSizes, is_static_input, refuse_fakes
from shardfuse.multidevice.execution.dry_run import DryRun, on_meta, shapes_only
from shardfuse.multidevice.execution.graphs import Graphs
from shardfuse.multidevice.execution.listing import Order
from shardfuse.multidevice.execution.planner import Planned, Planner, Request
from shardfuse.multidevice.execution.sharding import Sharding
from shardfuse.multidevice.global_plan import GlobalPlan
from shardfuse.multidevice.handoffs import Courier, Rehearsal
from shardfuse.multidevice.host.binding import Binding
from shardfuse.multidevice.host.call_seed import CallSeed
from shardfuse.multidevice.host.emit import EmittedProgram
from shardfuse.multidevice.plan_options import AUTO, PlanOptions
from shardfuse.multidevice.propagation.unit_dimensions import widened_output_layouts
from shardfuse.options import Options, read_options
from shardfuse.runtime.cpu.backend import cpu_backend
from shardfuse.runtime.cuda.backend import cuda_backend
from shardfuse.runtime.guards import Memo, guard_for
from shardfuse.runtime.kernels.kernel import Backend, Run
from shardfuse.runtime.torch_private import (
    any_requires_grad,
    is_autocasting,
    is_torch_profiling,
    is_zerotensor,
)
from shardfuse.segmenter import SegmentCandidateFinderOptions, SegmentedFusion

# Sets of global sizes that stay bound.
MAX_BOUND_SIZES = 256
# Ways of laying out the inputs that stay bound, for each of those.
MAX_BOUND_STRIDES = 16

_observers = OBSERVERS.get  # a warm call saves the lookup

Switches = tuple[str, ...]
# The device, switches and global sizes that a call names, and how many inputs it has.
How = tuple[torch.device | None, Switches, KnownSizes, int]
Key = tuple[Hashable, ...] | None
ChooseBackend = Callable[[torch.device, Options], Backend]


def default_backend(device: torch.device, options: Options) -> Backend:
    if device.type == "cuda":
        return cuda_backend(device, options.cache_dir)
    if device.type == "cpu":
        return cpu_backend(options.compiler, options.cache_dir)
    raise InputError(f"the inputs are on {device}, which cannot run kernels; use the CPU or a GPU")


@dataclass(eq=False)
class BoundCall:
    """A program, ready for inputs of one set of sizes and strides."""

    run: Run
    plan: GlobalPlan
    program: EmittedProgram
    binding: Binding
    agreement: Agreement | None  # None where no other rank has a part
    timed: tuple[Stopwatch, Run] | None = None


@dataclass(frozen=True)
class _Agreed:
    """What all ranks have settled for one set of global sizes, and this rank's calls of them."""

    planned: Planned
    agreement: Agreement | None
    keys: Cache[Key, Key] = field(default_factory=lambda: Cache(MAX_BOUND_STRIDES))


class Executor:
    """Given a SegmentedFusion, it runs those groups, and neither propagates nor decomposes.

    With `repeats`, the Fusion is folded.
    """

    def __init__(
        self,
        source: Fusion | SegmentedFusion,
        communicator: Communicator | None = None,
        choose_backend: ChooseBackend = default_backend,
        segmenter_options: SegmentCandidateFinderOptions | None = None,
        plan_options: PlanOptions | None = None,
        order: Order | None = None,
        repeats: Sequence[Repeat] = (),
    ) -> None:
        # A front end that gives options runs this as one program of a call.
        self._asked, self._is_whole_call = plan_options or PlanOptions(), plan_options is None
        fetched = {place for place, _ in self._asked.handoffs.fetched}
        self._planner = planner = Planner(source, segmenter_options, fetched, repeats)
        own = Communicator.instance if planner.meshes else Communicator.of_one
        self._communicator = communicator = communicator or own()
        self._dry_run = communicator if isinstance(communicator, DryRun) else None
        self._choose_backend = choose_backend
        self._is_shared = len({rank for mesh in planner.meshes for rank in mesh.ranks}) > 1
        self._has_peers = self._is_shared and self._dry_run is None and not self._asked.is_errand
        self._agreements = Agreements(communicator, planner.fusion, planner.origin, order, repeats)
        inputs = list(enumerate(planner.fusion.inputs()))
        self._static = [n for n, value in inputs if is_static_input(value)]
        self._varying = [
            (n, x.name in planner.size_symbols) for n, x in inputs if not is_static_input(x)
        ]
        # A frozenset keeps its hash.
        self._static_signature = Memo(lambda given: frozenset(enumerate(map(_signature, given))))
        self.latest: BoundCall | None = None
        self._latest_how: How | None = None
        self._is_like_latest: Callable[..., bool] | None = None
        self._agreed: Cache[Hashable, _Agreed] = Cache(MAX_BOUND_SIZES)
        self._bound: dict[Key, BoundCall] = {}  # it has the keys that `_agreed` has
        self.updated = planner.updated  # the places of the inputs that it writes to
        self._graphs = Graphs(planner.updated)
        self._seeds: dict[torch.device, CallSeed] = {}

    def run(
        self,
        inputs: Sequence[object],
        device: torch.device | None = None,
        switches: Switches = (),
        known: KnownSizes = (),
    ) -> list[torch.Tensor]:
        """`switches` names cuda_graph, or rules to turn off, for this call."""
        how = (device, switches, known, len(inputs))
        if how == self._latest_how and (outputs := self.rerun(self.latest, inputs)) is not None:
            return outputs
        latest, (bound, compile_seconds) = self.latest, self._enter(inputs, how)
        if OBSERVERS.get() or is_torch_profiling():
            return self._observed(bound, inputs, compile_seconds)
        # A call that comes twice running is likely to come again.
        if bound is latest and inputs and all(isinstance(x, torch.Tensor) for x in inputs):
            self._is_like_latest = guard_for(inputs)
        return bound.run(*inputs)

    def run_with(
        self, courier: Courier, inputs: Sequence[object], known: KnownSizes
    ) -> list[torch.Tensor]:
        """For a Fusion with handoffs."""
        bound, compile_seconds = self._enter(inputs, (None, (), known, len(inputs)))
        if OBSERVERS.get() or is_torch_profiling():
            return self._observed(bound, [*inputs, courier], compile_seconds)
        return bound.run(*inputs, courier)

    def start(self, inputs: Sequence[object]) -> Callable[[], list[torch.Tensor]]:
        """For an errand. It posts the collectives, and returns what waits for them."""
        bound, compile_seconds = self._enter(inputs, (None, (), (), len(inputs)))
        if OBSERVERS.get() or is_torch_profiling():
            finish: Any = self._observed(bound, inputs, compile_seconds)
            assert bound.timed is not None
            return partial(bound.timed[0].call, finish, (), 0.0)
        return cast(Callable[[], list[torch.Tensor]], bound.run(*inputs))

    def agree(self, inputs: Sequence[object], known: KnownSizes) -> None:
        """Raises where `run` would before it moves data."""
        self._enter(inputs, (None, (), known, len(inputs)))

    def _enter(self, inputs: Sequence[object], how: How) -> tuple[BoundCall, float]:
        """The program for a call on which the ranks have agreed, and the time to make it."""
        key, started = self._key(inputs, how), time.perf_counter()
        found = self._bound.get(key)
        if found is not None and found.agreement is not None:
            found.agreement.check(inputs)
        bound = found or self._prepare(inputs, how, key)
        self.latest, self._latest_how, self._is_like_latest = bound, how, None
        return bound, 0.0 if found else time.perf_counter() - started

    def rerun(self, bound: BoundCall | None, inputs: Sequence[object]) -> list[torch.Tensor] | None:
        """The fast path: the latest call again, behind one guard. None where `run` must do more."""
        is_alike = self._is_like_latest
        if bound is not self.latest or bound is None or is_alike is None or not is_alike(*inputs):
            return None
        if _observers() or is_torch_profiling():
            return None
        if bound.agreement is not None:
            bound.agreement.check(inputs)
        return bound.run(*inputs)

    def is_bound(self, inputs: Sequence[object]) -> bool:
        """Whether such inputs have been run, with any switches."""
        wanted = self._key(inputs, (None, (), (), len(inputs)))
        return wanted is not None and any(key and key[1:] == wanted[1:] for key in self._bound)

    def explain(self, inputs: Sequence[object], known: KnownSizes = ()) -> Plan:
        """Plans without compiling, running, or waiting for another rank."""
        return self.rehearse(inputs, known, None)[0]

    @collector_paused(sweeps=False)
    def rehearse(
        self, inputs: Sequence[object], known: KnownSizes, courier: Rehearsal | None
    ) -> tuple[Plan, GlobalPlan]:
        request = self._request(inputs, (), known)
        planned = self._plan(request)
        emitted = self._planner.program(planned, request)
        return planned.describe(emitted, request, courier), planned.plan

    def outputs_without_data(self, inputs: Sequence[object]) -> list[torch.Tensor]:
        planned = self._plan(request := self._request(inputs))
        program = self._planner.program(planned, request).program
        return shapes_only(program, request.arguments.sizes)()

    def print_scheduled(self, inputs: Sequence[object]) -> str:
        planned = self._plan(request := self._request(inputs))
        emitted = self._planner.program(planned, request)
        return f"{print_fusion(planned.plan.segmented.fusion)}\n\n{emitted.program}"

    def print_host_program(self) -> str:
        """That of the latest call, or else the one for typical sizes."""
        if self.latest is not None:
            return str(self.latest.program.program)
        return str(self._planner.preview(self._communicator.rank())[0].program)

    def segment(self, inputs: Sequence[object]) -> SegmentedFusion:
        request = self._request(inputs)
        plan_options = self._plan_options(request.arguments.device, request.options)
        return self._planner.segment(request, plan_options)

    def output_shardings(self) -> list[Sharding]:
        """Those of the latest call; none if there was none yet, or the Fusion has no mesh."""
        if self.latest is None or not self._planner.meshes:
            return []
        layouts = [layout_of(tensor) for tensor in self.latest.plan.returned]
        if not any(1 in mesh.shape for mesh in self._planner.meshes):
            return list(map(Sharding, layouts))
        widened = widened_output_layouts(self._planner.fusion, self.latest.binding.sizes)
        return list(map(Sharding, layouts, widened))

    def _key(self, inputs: Sequence[object], how: How) -> Key:
        try:
            static = self._static_signature([inputs[n] for n in self._static])
            varying = (_signature(inputs[n], is_size) for n, is_size in self._varying)
            return ((how, is_autocasting()), static, *varying, len(inputs))
        except (RuntimeError, IndexError):  # an input that _prepare will name
            return None

    def _request(
        self, inputs: Sequence[object], switches: Switches = (), known: KnownSizes = ()
    ) -> Request:
        switches += ("cuda_graph",) * self._asked.cuda_graph
        communicator, options = self._communicator, read_options().switched(switches)
        if self._dry_run is not None:
            inputs = on_meta(inputs)
        arguments = self._planner.read(inputs, communicator.rank(), communicator.size(), known)
        return Request(arguments, communicator.rank(), options, communicator.dumper(options))

    def _plan_options(self, device: torch.device | None, options: Options) -> PlanOptions:
        # A graph's inputs are its own, and must stay where they are.
        asked = replace(self._asked, donated=()) if options.cuda_graph else self._asked
        overlap = AUTO if options.overlap and asked.overlap == 1 else asked.overlap
        if not self._is_shared:
            is_gpu = device is not None and device.type == "cuda"
            return replace(asked, overlap=overlap, cluster=nominal_cluster(is_gpu))
        job = self._communicator
        if device is None or device.type == "meta":
            device = job.device()
        is_gpu = device.type == "cuda"
        is_one_host = job.is_simulated or job.local_size() == job.size()
        if self._dry_run is not None and (meant := self._dry_run.cluster) is not None:
            is_gpu, is_one_host = meant.is_gpu, job.size() <= meant.devices_per_host
        cluster = nominal_cluster(is_gpu, job.size(), is_one_host, options.link_gbits)
        return replace(asked, overlap=overlap, cluster=cluster)

    def _plan(self, request: Request) -> Planned:
        plan_options = self._plan_options(request.arguments.device, request.options)
        return self._planner.plan(request.arguments.sizes, plan_options, request.dump)

    @collector_paused(sweeps=False)
    def _prepare(self, inputs: Sequence[object], how: How, key: Key) -> BoundCall:
        device, switches, known, _ = how
        planner = self._planner
        try:
            arguments, _, options, dump = request = self._request(inputs, switches, known)
            dump("fusion_args", partial(fusion_arguments, planner.fusion, inputs, arguments.sizes))
            refuse_fakes(inputs)
            device = self._device(arguments.device, device)
            mode = f"the call runs on {device.type}, with cuda_graph={options.cuda_graph}"
            plan_options = self._plan_options(device, options)
            mode += f" and overlap={plan_options.overlap}"
            sizes = (mode, *sorted(arguments.sizes.items()))
            agreed = self._agreed.get(sizes)
            planned = (
                agreed.planned if agreed else planner.plan(arguments.sizes, plan_options, dump)
            )
            program, binding, run = self._bind(planned, request, device)
            agreement = agreed.agreement if agreed else None
            if self._has_peers and agreement is None:
                agreement = self._agreements.on(planned.plan, arguments, mode)
        except Exception as error:
            if self._has_peers:
                announce_failure(self._communicator, error)
            raise
        if agreement is not None:
            agreement.check(inputs)
        agreed = agreed or self._keep(sizes, _Agreed(planned, agreement))
        for evicted in agreed.keys.put(key, key):
            del self._bound[evicted]
        if binding.is_graphed:
            run = self._graphs.around(run, planned.plan, program, binding)
        is_tracked = any_requires_grad(*inputs)
        if is_tracked or device.type != "cpu" or is_autocasting() or binding.seed is not None:
            run = _isolated(run, binding)
        self._bound[key] = BoundCall(run, planned.plan, program, binding, agreement)
        return self._bound[key]

    def _keep(self, key: Hashable, agreed: _Agreed) -> _Agreed:
        for evicted in self._agreed.put(key, agreed):
            for call_key in evicted.keys:
                del self._bound[call_key]
        self._planner.keep(agreed.planned)
        return agreed

    def _bind(
        self, planned: Planned, request: Request, device: torch.device
    ) -> tuple[EmittedProgram, Binding, Run]:
        arguments, _, options, dump = request
        communicator, backend = self._communicator, self._choose_backend(device, options)
        program = self._planner.program(planned, request)
        transport = partial(communicator.transport, device)
        if (draws := self._planner.seeds) and device not in self._seeds and not self._dry_run:
            is_for_host = any(expr.attrs_as(SeedAttrs).number for expr in draws)
            self._seeds[device] = CallSeed(communicator, device, self._has_peers, is_for_host)
        seed = self._seeds.get(device)
        sizes = planned.local_sizes(arguments, backend.processors)
        is_graphed = options.cuda_graph and backend.capture is not None
        is_graphed &= not (self._asked.handoffs or self._asked.is_errand)
        binding = Binding(sizes, backend, transport, communicator.recorder, dump, seed, is_graphed)
        dump("launch_param", partial(launch_parameters, program.program, sizes, device))
        if self._dry_run is None:
            with _made_current(device):
                return program, binding, program.bind(binding)
        describe = partial(planned.describe, program, request)
        if not self._asked.handoffs:  # or else its caller shows it, with the Courier's part
            self._dry_run.show_once(program, describe)
        if self._is_whole_call:
            self._dry_run.show_call_once(program, describe)
        return program, binding, shapes_only(program.program, sizes)

    def _observed(
        self, bound: BoundCall, inputs: Sequence[object], compile_seconds: float
    ) -> list[torch.Tensor]:
        """Binds the program again with a clock on each step, so that other calls pay nothing."""
        device = bound.binding.backend.device
        if bound.timed is None:
            stopwatch = Stopwatch(device, self._planner.origin)
            run = bound.run
            if self._dry_run is None:
                with _made_current(device):
                    run = bound.program.bind(replace(bound.binding, wrap=stopwatch.timed))
                run = _isolated(run, bound.binding)
            bound.timed = stopwatch, run
        stopwatch, run = bound.timed
        # torch's profiler sees inside a CUDA graph; a clock between the steps cannot.
        is_replayed = bound.binding.is_graphed and not OBSERVERS.get()
        return stopwatch.call(bound.run if is_replayed else run, inputs, compile_seconds)

    def _device(self, found: torch.device | None, asked: torch.device | None) -> torch.device:
        if self._dry_run is not None:
            return torch.device("cpu")
        if asked is not None and asked.type == "cuda" and asked.index is None:
            asked = torch.device("cuda", torch.cuda.current_device())
        if found and asked and (found.type, found.index or 0) != (asked.type, asked.index or 0):
            raise InputError(
                f"the inputs are on {found}, but device={asked}; move them there, or drop device="
            )
        return found or asked or self._communicator.device()


def _signature(argument: object, is_size: bool = False) -> Hashable:
    if isinstance(argument, torch.Tensor):
        return (
            argument.shape,
            argument.stride(),
            argument.dtype,
            argument.device,
            type(argument),
            argument.is_neg(),
            argument.is_conj(),
            is_zerotensor(argument),
            argument.requires_grad,
        )
    return type(argument), argument if is_size and isinstance(argument, Hashable) else None


def _made_current(device: torch.device) -> AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _isolated(run: Run, binding: Binding) -> Run:
    """Keeps the caller's autograd, autocast and current GPU from changing what a program does.

    A program that draws random numbers also gets a new seed for each call.
    """
    device, seed = binding.backend.device, binding.seed

    def isolated(*inputs: object) -> list[torch.Tensor]:
        if torch.is_autocast_enabled(device.type):
            with torch.autocast(device.type, enabled=False):
                return isolated(*inputs)
        with torch.no_grad(), _made_current(device):
            if seed is not None:
                seed.renew()
            return run(*inputs)

    return isolated
