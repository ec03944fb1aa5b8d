"""Runs a Fusion on this rank. One device is a mesh of one, and takes the same path.

Three things are cached, from the most shared to the least: a global plan, for all sizes within its
guards; a host program, for each pattern of input strides; and a bound program, for exact sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from shardfuse.dump import Dumper
from shardfuse.errors import InputError
from shardfuse.ir.extent import Sizes
from shardfuse.ir.fusion import Fusion, copy_fusion
from shardfuse.ir.layout import Layout, check_sharding, layout_of
from shardfuse.ir.printer import print_fusion
from shardfuse.launch.communicator import Communicator
from shardfuse.multidevice.agreement import agree, announce_failure
from shardfuse.multidevice.arguments import Arguments, read_arguments, size_symbols
from shardfuse.multidevice.emit import Binding, EmittedProgram
from shardfuse.multidevice.global_plan import GlobalPlan
from shardfuse.multidevice.host_ir import project
from shardfuse.multidevice.plan import Plan, describe
from shardfuse.multidevice.sharding import check_ranks
from shardfuse.options import Options, read_options
from shardfuse.runtime.cpu_backend import CpuBackend, cpu_backend
from shardfuse.runtime.cuda_backend import cuda_backend, gpu_of
from shardfuse.runtime.kernel import Backend, Run

# Sets of global sizes that stay bound. The oldest goes first, so that all ranks forget alike.
MAX_BOUND_SIZES = 256

ChooseBackend = Callable[[torch.device, Options], Backend]


def default_backend(device: torch.device, options: Options) -> Backend:
    if device.type == "cuda":
        return cuda_backend(device, options.cache_dir)
    if device.type == "cpu":
        return cpu_backend(options.compiler, options.cache_dir)
    raise InputError(f"the inputs are on {device}, which cannot run kernels; use the CPU or a GPU")


@dataclass(eq=False)
class _Planned:
    plan: GlobalPlan
    programs: dict[Hashable, EmittedProgram] = field(default_factory=dict)


class Executor:
    def __init__(
        self,
        fusion: Fusion,
        communicator: Communicator | None = None,
        choose_backend: ChooseBackend = default_backend,
    ) -> None:
        self._fusion = copy_fusion(fusion)
        self._meshes = {
            t.mesh: t.name for t in reversed(self._fusion.tensors()) if t.mesh is not None
        }
        own = Communicator.instance if self._meshes else Communicator.of_one
        self._communicator = communicator or own()
        self._choose_backend = choose_backend
        self._is_shared = len({rank for mesh in self._meshes for rank in mesh.ranks}) > 1
        self._size_symbols = size_symbols(self._fusion)
        self._is_size = [value.name in self._size_symbols for value in self._fusion.inputs()]
        self._planned: list[_Planned] = []
        self._latest: GlobalPlan | None = None
        self._bound: dict[Hashable, Run] = {}
        self._agreed: dict[Hashable, list[Hashable]] = {}

    def run(
        self, inputs: Sequence[object], device: torch.device | None = None, graph: bool = False
    ) -> list[torch.Tensor]:
        try:
            key: Hashable = (device, graph, *map(_signature, inputs, self._is_size), len(inputs))
            run = self._bound.get(key)
        except (RuntimeError, TypeError):  # an input that _prepare will name
            key, run = None, None
        return (run or self._prepare(inputs, device, graph, key))(*inputs)

    def explain(self, inputs: Sequence[object]) -> Plan:
        """Plans without compiling, running, or waiting for another rank."""
        arguments = self._read(inputs)
        # A plan made here is not kept: a rank that alone explains must not come to plan alone.
        planned = self._find(arguments.sizes) or _Planned(
            GlobalPlan.make(self._fusion, arguments.sizes)
        )
        rank = self._communicator.rank()
        emitted = planned.programs.get(arguments.strides)
        program = (
            emitted.program if emitted else project(planned.plan.segmented, rank, arguments.strides)
        )
        device = arguments.device or torch.device("cpu")
        gpu = gpu_of(device)
        processors = gpu.multiprocessors if device.type == "cuda" else CpuBackend.processors
        return describe(program, rank, arguments.local_sizes(processors), gpu)

    def output_layouts(self) -> list[Layout]:
        """Those of the newest plan; none if there is none yet, or the Fusion has no mesh."""
        if self._latest is None or not self._meshes:
            return []
        return [layout_of(tensor) for tensor in self._latest.propagated.outputs()]

    def _read(self, inputs: Sequence[object]) -> Arguments:
        for mesh, name in self._meshes.items():
            check_ranks(mesh, self._communicator.size(), name)
        for tensor in self._fusion.tensors():
            self._fusion.require(check_sharding(tensor))
        return read_arguments(self._fusion, inputs, self._communicator.rank(), self._size_symbols)

    def _find(self, sizes: Sizes) -> _Planned | None:
        return next((planned for planned in self._planned if planned.plan.serves(sizes)), None)

    def _prepare(
        self, inputs: Sequence[object], device: torch.device | None, graph: bool, key: Hashable
    ) -> Run:
        try:
            options, arguments = read_options(), self._read(inputs)
            options = replace(options, cuda_graph=graph or options.cuda_graph)
            device = self._device(arguments.device, device)
            planned, run = self._bind(self._find(arguments.sizes), arguments, device, options)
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
        if planned not in self._planned:
            self._planned.append(planned)
        self._latest = planned.plan
        self._agreed[sizes].append(key)
        self._bound[key] = run
        return run

    def _bind(
        self, planned: _Planned | None, arguments: Arguments, device: torch.device, options: Options
    ) -> tuple[_Planned, Run]:
        communicator = self._communicator
        backend = self._choose_backend(device, options)
        rank, sizes = communicator.rank(), arguments.local_sizes(backend.processors)
        dump = Dumper(options.dumps, rank, communicator.write)
        if planned is None:
            planned = _Planned(GlobalPlan.make(self._fusion, arguments.sizes))
            if rank == 0:  # the others' are the same
                dump("fusion_ir_original", lambda: print_fusion(self._fusion))
                dump("fusion_ir", partial(print_fusion, planned.plan.propagated))
                dump("segmented_fusion", planned.plan.segmented.__str__)
        if arguments.strides not in planned.programs:
            program = project(planned.plan.segmented, rank, arguments.strides)
            planned.programs[arguments.strides] = EmittedProgram(program)
            dump("host_ir", program.__str__)
            if not options.dumps.isdisjoint(("cpu_kernel", "cuda_kernel")):
                kernels = describe(program, rank, sizes, gpu_of(device)).kernels
                dump("cpu_kernel", lambda: "\n".join(dict.fromkeys(k.cpu_source for k in kernels)))
                dump(
                    "cuda_kernel", lambda: "\n".join(dict.fromkeys(k.cuda_source for k in kernels))
                )
        binding = Binding(sizes, backend, partial(communicator.transport, device), dump)
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            run = planned.programs[arguments.strides].bind(binding)
        return planned, _isolated(backend.graphed(run) if options.cuda_graph else run, device)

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


def _isolated(run: Run, device: torch.device) -> Run:
    """Keeps the caller's autograd, autocast and current GPU from changing what a program does."""

    def isolated(*inputs: object) -> list[torch.Tensor]:
        if torch.is_autocast_enabled(device.type):
            with torch.autocast(device.type, enabled=False):
                return isolated(*inputs)
        with torch.no_grad(), torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            return run(*inputs)

    return isolated
