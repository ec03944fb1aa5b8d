"""`FusionExecutorCache`: runs a Fusion, and plans again when it is edited."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from shardfuse.ir.fusion import Fusion
from shardfuse.multidevice.executor import Executor
from shardfuse.multidevice.plan import Plan
from shardfuse.multidevice.sharding import Sharding
from shardfuse.options import DISABLES, ENABLES, check_names
from shardfuse.segmenter import SegmentCandidateFinderOptions, SegmentedFusion

Device = int | str | torch.device | None


class FusionExecutorCache:
    """A Fusion's plans. They are made again if its ops or shardings change.

    A SegmentedFusion, such as a loaded one, runs in the groups that it has.
    """

    def __init__(
        self,
        fusion: Fusion | SegmentedFusion,
        options: SegmentCandidateFinderOptions | None = None,
    ) -> None:
        self._source = fusion
        self._fusion = fusion if isinstance(fusion, Fusion) else fusion.fusion
        self._options = options
        self._revision: int | None = None
        self._current: Executor | None = None

    def fusion(self) -> Fusion:
        return self._fusion

    def execute(
        self,
        inputs: Iterable[object],
        *,
        device: Device = None,
        _enable_options: Sequence[str] = (),
        _disable_options: Sequence[str] = (),
    ) -> list[torch.Tensor]:
        switches: tuple[str, ...] = ()
        if _enable_options or _disable_options:
            enabled = check_names("_enable_options", _enable_options, ENABLES)
            switches = (
                *sorted(enabled | check_names("_disable_options", _disable_options, DISABLES)),
            )
        return self._executor().run(flattened(inputs), _device(device), switches)

    def explain(self, inputs: Iterable[object]) -> Plan:
        return self._executor().explain(flattened(inputs))

    def segment(self, inputs: Iterable[object]) -> SegmentedFusion:
        return self._executor().segment(flattened(inputs))

    def is_compiled(self, inputs: Iterable[object]) -> bool:
        """Whether a call with these sizes and strides is ready, having been made before."""
        return self._executor().is_bound(flattened(inputs))

    def get_cuda_kernel(self, inputs: Iterable[object]) -> str:
        """The source of each kernel that this call launches, with or without a GPU."""
        return self.explain(inputs).cuda_source

    def get_scheduled_ir(self, inputs: Iterable[object]) -> str:
        """The ops with every sharding worked out, then this rank's host program."""
        return self._executor().print_scheduled(flattened(inputs))

    def get_output_shardings(self) -> list[Sharding]:
        """Those of the latest call."""
        return self._executor().output_shardings()

    def _executor(self) -> Executor:
        if self._current is None or self._revision != self._fusion.container.revision:
            if not self._fusion.outputs():
                raise NotImplementedError("the fusion has no outputs; call fd.add_output(tensor)")
            self._current = Executor(self._source, segmenter_options=self._options)
            self._revision = self._fusion.container.revision
        return self._current


def flattened(inputs: Iterable[object]) -> list[object]:
    if isinstance(inputs, torch.Tensor):
        raise TypeError("inputs must be a list; write [tensor]")
    flat: list[object] = []
    for item in inputs:
        flat += item if isinstance(item, list | tuple) else (item,)
    return flat


def _device(device: Device) -> torch.device | None:
    if device is None:
        return None
    return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
