"""Runs a Fusion on this rank. One device is a mesh of one, and takes the same path."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch

from shardfuse.dump import Dumper
from shardfuse.errors import InputError
from shardfuse.ir.fusion import Fusion
from shardfuse.ir.layout import Layout, layout_of
from shardfuse.launch.communicator import Communicator
from shardfuse.multidevice.agreement import agree, announce_failure, share_seed
from shardfuse.multidevice.arguments import Arguments
from shardfuse.multidevice.emit import Binding
from shardfuse.multidevice.global_plan import GlobalPlan
from shardfuse.multidevice.plan import Plan
from shardfuse.multidevice.planner import Planner
from shardfuse.options import Options, read_options
from shardfuse.runtime.cpu_backend import cpu_backend
from shardfuse.runtime.cuda_backend import cuda_backend
from shardfuse.runtime.kernel import Backend, Run
from shardfuse.runtime.library import draw_seed
from shardfuse.segmenter import SegmentCandidateFinderOptions, SegmentedFusion

# Sets of global sizes that stay bound. The oldest goes first, so that all ranks forget alike.
MAX_BOUND_SIZES = 256

Switches = tuple[str, ...]
ChooseBackend = Callable[[torch.device, Options], Backend]


def default_backend(device: torch.device, options: Options) -> Backend:
    if device.type == "cuda":
        return cuda_backend(device, options.cache_dir)
    if device.type == "cpu":
        return cpu_backend(options.compiler, options.cache_dir)
    raise InputError(f"the inputs are on {device}, which cannot run kernels; use the CPU or a GPU")


class Executor:
    """Given a SegmentedFusion, it runs those groups, and neither propagates nor decomposes."""

    def __init__(
        self,
        source: Fusion | SegmentedFusion,
        communicator: Communicator | None = None,
        choose_backend: ChooseBackend = default_backend,
        segmenter_options: SegmentCandidateFinderOptions | None = None,
    ) -> None:
        self._planner = planner = Planner(source, segmenter_options)
        own = Communicator.instance if planner.meshes else Communicator.of_one
        self._communicator = communicator or own()
        self._choose_backend = choose_backend
        self._is_shared = len({rank for mesh in planner.meshes for rank in mesh.ranks}) > 1
        self._is_size = [value.name in planner.size_symbols for value in planner.fusion.inputs()]
        self._latest: GlobalPlan | None = None
        self._bound: dict[Hashable, Run] = {}
        self._agreed: dict[Hashable, list[Hashable]] = {}

    def run(
        self, inputs: Sequence[object], device: torch.device | None = None, switches: Switches = ()
    ) -> list[torch.Tensor]:
        """`switches` names cuda_graph, or rules to turn off, for this call."""
        try:
            key: Hashable = (device, switches, *map(_signature, inputs, self._is_size), len(inputs))
            run = self._bound.get(key)
        except (RuntimeError, TypeError):  # an input that _prepare will name
            key, run = None, None
        return (run or self._prepare(inputs, device, switches, key))(*inputs)

    def explain(self, inputs: Sequence[object]) -> Plan:
        """Plans without compiling, running, or waiting for another rank."""
        arguments, options, dump = self._begin(inputs, ())
        planned = self._planner.plan(arguments.sizes, dump)
        program = self._planner.program(planned, arguments, options, dump)
        return self._planner.describe(program, arguments, dump.rank)

    def segment(self, inputs: Sequence[object]) -> SegmentedFusion:
        arguments, options, dump = self._begin(inputs, ())
        return self._planner.segment(arguments.sizes, options, dump)

    def output_layouts(self) -> list[Layout]:
        """Those of the newest plan; none if there is none yet, or the Fusion has no mesh."""
        if self._latest is None or not self._planner.meshes:
            return []
        return [layout_of(tensor) for tensor in self._latest.propagated.returned()]

    def _begin(
        self, inputs: Sequence[object], switches: Switches
    ) -> tuple[Arguments, Options, Dumper]:
        communicator, options = self._communicator, read_options().switched(switches)
        arguments = self._planner.read(inputs, communicator.rank(), communicator.size())
        return arguments, options, Dumper(options.dumps, communicator.rank(), communicator.write)

    def _prepare(
        self,
        inputs: Sequence[object],
        device: torch.device | None,
        switches: Switches,
        key: Hashable,
    ) -> Run:
        try:
            arguments, options, dump = self._begin(inputs, switches)
            device = self._device(arguments.device, device)
            backend = self._choose_backend(device, options)
            planned = self._planner.plan(arguments.sizes, dump)
            program = self._planner.program(planned, arguments, options, dump)
            transport = partial(self._communicator.transport, device)
            seed = _new_seed(device) if self._planner.draws_seed else None
            local_sizes = arguments.local_sizes(backend.processors)
            with _made_current(device):
                run = program.bind(Binding(local_sizes, backend, transport, dump, seed))
        except Exception as error:
            if self._is_shared:
                announce_failure(self._communicator, error)
            raise
        mode = f"the call runs on {device.type}, with cuda_graph={options.cuda_graph}"
        sizes = (mode, *arguments.sizes.values())
        if sizes not in self._agreed:
            if self._is_shared:
                agree(self._communicator, [*arguments.facts, mode], planned.plan.fingerprint)
            if len(self._agreed) == MAX_BOUND_SIZES:
                for forgotten in self._agreed.pop(next(iter(self._agreed))):
                    del self._bound[forgotten]
            self._agreed[sizes] = []
        self._planner.keep(planned)
        self._latest = planned.plan
        self._agreed[sizes].append(key)
        if options.cuda_graph:
            run = backend.graphed(run, self._planner.updated)
        self._bound[key] = _isolated(run if seed is None else self._seeded(run, seed), device)
        return self._bound[key]

    def _seeded(self, run: Run, seed: torch.Tensor) -> Run:
        def seeded(*inputs: object) -> list[torch.Tensor]:
            # Every rank draws, so that generators that were in step stay so.
            drawn = self._communicator.draw(draw_seed)
            seed.fill_(share_seed(self._communicator, drawn) if self._is_shared else drawn)
            return run(*inputs)

        return seeded

    def _device(self, found: torch.device | None, asked: torch.device | None) -> torch.device:
        if asked is not None and asked.type == "cuda" and asked.index is None:
            asked = torch.device("cuda", torch.cuda.current_device())
        if (
            found is not None
            and asked is not None
            and (found.type, found.index or 0) != (asked.type, asked.index or 0)
        ):
            raise InputError(
                f"the inputs are on {found}, but device={asked}; move them there, or drop device="
            )
        return found or asked or self._communicator.device()


def _signature(argument: object, is_size: bool) -> Hashable:
    if isinstance(argument, torch.Tensor):
        return (
            argument.shape,
            argument.stride(),
            argument.dtype,
            argument.device,
            type(argument),
            argument.is_neg(),
        )
    return type(argument), argument if is_size else None


def _new_seed(device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):  # later calls write it, in any mode
        return torch.empty((), dtype=torch.int64, device=device)


def _made_current(device: torch.device) -> AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _isolated(run: Run, device: torch.device) -> Run:
    """Keeps the caller's autograd, autocast and current GPU from changing what a program does."""

    def isolated(*inputs: object) -> list[torch.Tensor]:
        if torch.is_autocast_enabled(device.type):
            with torch.autocast(device.type, enabled=False):
                return isolated(*inputs)
        with torch.no_grad(), _made_current(device):
            return run(*inputs)

    return isolated
