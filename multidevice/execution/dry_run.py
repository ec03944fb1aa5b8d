"""One rank of a job of any size, alone and with no data: calls are planned, and nothing runs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from shardfuse.dump import Dumper
from shardfuse.errors import CommunicationError
from shardfuse.ir.extent import Sizes, evaluate_all
from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.launch.communicator import Communicator
from shardfuse.launch.control.channel import ControlChannel
from shardfuse.launch.control.flight_recorder import Describe
from shardfuse.launch.job import Job
from shardfuse.limits import MAX_MESH_SIZE
from shardfuse.multidevice.cluster import Cluster
from shardfuse.multidevice.diagnostics.explain import Plan
from shardfuse.multidevice.host.host_ir import HostProgram
from shardfuse.options import Options, read_options
from shardfuse.runtime.kernels.kernel import Run
from shardfuse.runtime.scheduling.steps import View
from shardfuse.runtime.torch_private import (
    device_constructors,
    dispatch_mode_count,
    tree_leaves,
    tree_map_only,
)
from shardfuse.runtime.torch_types import TORCH_DTYPES

META = torch.device("meta")
Show = Callable[[Plan], None]


@contextmanager
def dry_run(
    rank: int, size: int, show: Show, cluster: Cluster | None = None, show_call: Show | None = None
) -> Iterator[None]:
    """Inside, tensors have shapes and no memory. Each new program's plan goes to `show`, and each
    new call's, which has its backward too, to `show_call`."""
    with (
        DryRun(Job("dry run", rank, size, 0, 1), show, cluster, show_call).as_instance(),
        _NoData(),
    ):
        yield


class DryRun(Communicator):
    """Its plans are those that a job on `cluster` would make, or else one on a host's CPUs."""

    is_simulated = True

    def __init__(
        self, job: Job, show: Show, cluster: Cluster | None = None, show_call: Show | None = None
    ) -> None:
        super().__init__(job, dist.HashStore(), read_options())
        self._show, self._show_call, self.cluster = show, show_call, cluster
        self._shown: WeakSet[Any] = WeakSet()
        self._calls_shown: WeakSet[Any] = WeakSet()
        self.control = _Echo(job, self._store, self._options.timeout)

    def show_once(self, program: object, describe: Callable[[], Plan]) -> None:
        if program not in self._shown:
            self._shown.add(program)
            self._show(describe())

    def show_call_once(self, call: object, describe: Callable[[], Plan]) -> None:
        if self._show_call is not None and call not in self._calls_shown:
            self._calls_shown.add(call)
            self._show_call(describe())

    def alone(self) -> Communicator:
        return DryRun(Job("dry run"), self._show, self.cluster, self._show_call)

    def part(self, ranks: Sequence[int], name: str, stream: int) -> Communicator:
        def show(plan: Plan) -> None:
            self._show(replace(plan, rank=self.rank()))

        return DryRun(
            Job("dry run", ranks.index(self.rank()), len(ranks), 0, 1), show, self.cluster
        )

    def device(self) -> torch.device:
        return META

    def dumper(self, options: Options) -> Dumper:
        own = range(self.rank(), self.rank() + 1)
        return super().dumper(replace(options, dump_ranks=(own,)))

    def process_group(self) -> dist.ProcessGroup:
        raise CommunicationError(
            "`shardfuse explain` starts no other ranks, so there is no torch process group; "
            "leave DTensors and checkpoints out of the script that you explain"
        )


def on_meta(values: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(META), values)


def shapes_only(program: HostProgram, sizes: Sizes) -> Run:
    """Returns what the program would, without data."""

    def empty(output: View | TensorView | None) -> Any:
        if (tensor := output.tensor if isinstance(output, View) else output) is None:
            return None
        shape, dtype = evaluate_all(tensor.extents, sizes), TORCH_DTYPES[tensor.data_type]
        return torch.empty(shape, dtype=dtype, device=META)

    return lambda *inputs: list(map(empty, program.outputs))


class _Echo(ControlChannel):
    """Every other rank agrees."""

    def exchange(self, message: str, purpose: str | Describe) -> list[str]:
        self.rounds += 1
        return [message] * self._job.size

    def gather(self, data: bytes, purpose: str) -> list[bytes]:
        return []


class _NoData(TorchFunctionMode):
    """Keeps tensors on the meta device, even where a script names another one.

    Short lists of numbers are the exception, as meshes are made of them.
    """

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        arguments: Sequence[Any] = (),
        named: Mapping[str, Any] | None = None,
    ) -> Any:
        named = dict(named or {})
        if dispatch_mode_count():  # a capture, whose tensors are fake already
            return function(*arguments, **named)
        given = [x for x in tree_leaves((arguments, named)) if isinstance(x, torch.Tensor)]
        if any(x.is_meta for x in given):
            if function in (torch.Tensor.cpu, torch.Tensor.cuda):
                return arguments[0]
            if function is torch.Tensor.to:
                arguments = [META if isinstance(x, str | torch.device) else x for x in arguments]
            if not all(x.is_meta for x in given):
                arguments, named = on_meta((arguments, named))
        if named.get("device") is not None or function in device_constructors():
            named["device"] = META
        result = function(*arguments, **named)
        is_list = function in (torch.arange, torch.tensor, torch.as_tensor) and not given
        if is_list and type(result) is torch.Tensor and result.numel() <= MAX_MESH_SIZE:
            return function(*arguments, **{**named, "device": "cpu"})
        return result
