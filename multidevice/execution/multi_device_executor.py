"""nvFuser's `MultiDeviceExecutor`, over the Executor that runs every Fusion here."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from enum import Enum

import torch

from shardfuse.errors import DefinitionError, OptionError
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.transforms.rewrite import copy_fusion
from shardfuse.multidevice.execution.arguments import apart_from_updated
from shardfuse.multidevice.execution.executor import Executor

CommunicatorBackend = Enum("CommunicatorBackend", ["nccl", "ucc", "cuda"])


@dataclass(slots=True)
class MultiDeviceExecutorParams:
    """These tune nvFuser's host programs and change no result. They are checked, and not used."""

    backend_type: CommunicatorBackend = CommunicatorBackend.nccl
    use_allocation_cache: bool = False
    number_of_streams: int = 4
    offset_stream_indexing_by_rank: bool = False
    inter_stream_synchronization: bool = False


class MultiDeviceExecutor:
    """Runs a copy of the Fusion, which later edits do not reach."""

    def __init__(self, fusion: Fusion, params: MultiDeviceExecutorParams | None = None) -> None:
        if not isinstance(fusion, Fusion):
            raise TypeError(f"expected a Fusion, such as fd.fusion, not a {type(fusion).__name__}")
        if not fusion.outputs():
            raise DefinitionError("the fusion has no outputs; call fd.add_output(tensor)")
        if params is not None:
            _check(params)
        self._executor = Executor(copy_fusion(fusion))

    def run(self, args: Iterable[object]) -> list[torch.Tensor]:
        if isinstance(args, torch.Tensor):
            raise TypeError("args must be a list; write [tensor]")
        return self._executor.run(apart_from_updated(list(args), self._executor.updated))

    def __str__(self) -> str:
        return self._executor.print_host_program()


def _check(params: MultiDeviceExecutorParams) -> None:
    for field in fields(MultiDeviceExecutorParams):
        if not isinstance(value := getattr(params, field.name), kind := type(field.default)):
            raise TypeError(f"{field.name} must be a {kind.__name__}, not {value!r}")
    if params.number_of_streams < 1:
        raise OptionError(f"number_of_streams is {params.number_of_streams}; ask for 1 or more")
