"""`FusionExecutorCache`: runs a Fusion, and plans again when it is edited."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import cast

import torch

from shardfuse.cache import Cache
from shardfuse.frontend.checking import check_every_value
from shardfuse.frontend.nvfuser.sharded_inputs import (
    Distributions,
    distributions_of,
    unwrapped,
    with_layouts,
    wrapped,
)
from shardfuse.frontend.pytorch.placed import after_update
from shardfuse.frontend.pytorch.tensor.sharded_tensor import ShardedTensor
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.multidevice.diagnostics.explain import Plan
from shardfuse.multidevice.execution.arguments import apart_from_updated
from shardfuse.multidevice.execution.executor import Executor
from shardfuse.multidevice.execution.sharding import Sharding
from shardfuse.options import DISABLES, ENABLES, check_names
from shardfuse.segmenter import SegmentCandidateFinderOptions, SegmentedFusion

Device = int | str | torch.device | None
MAX_EXECUTORS = 64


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
        # By the layouts of the ShardedTensors among the inputs. With none, the key is ().
        self._executors: Cache[Distributions, Executor] = Cache(MAX_EXECUTORS)
        self._latest: Executor | None = None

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
            disabled = check_names("_disable_options", _disable_options, DISABLES)
            switches = tuple(sorted(enabled | disabled))
        given = flattened(inputs)
        if ShardedTensor not in map(type, given):
            self._latest = executor = self._executor()
            if executor.updated:
                given = apart_from_updated(given, executor.updated)
            return executor.run(given, _device(device), switches)
        self._latest = executor = self._executor(distributions_of(given))
        shards, known = unwrapped(self._fusion, given)
        shards = apart_from_updated(shards, executor.updated)
        outputs = executor.run(shards, _device(device), switches, known)
        after_update(*(cast(torch.Tensor, given[place]) for place in executor.updated))
        return wrapped(executor, outputs)

    def explain(self, inputs: Iterable[object]) -> Plan:
        given = flattened(inputs)
        return self._executor(distributions_of(given)).explain(*unwrapped(self._fusion, given))

    def check(self, inputs: Iterable[object]) -> None:
        """Runs sharded and on one device, and raises at the first value that differs."""
        given = flattened(inputs)
        fusion = with_layouts(self._fusion, distributions_of(given))
        check_every_value(fusion, *unwrapped(self._fusion, given))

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
        self._executor()  # forgets that call if the Fusion has been edited since
        return [] if self._latest is None else self._latest.output_shardings()

    def _executor(self, distributions: Distributions = ()) -> Executor:
        if self._revision != self._fusion.container.revision:
            if not self._fusion.outputs():
                raise NotImplementedError("the fusion has no outputs; call fd.add_output(tensor)")
            self._executors, self._latest = Cache(MAX_EXECUTORS), None
            self._revision = self._fusion.container.revision
        key = distributions if any(distributions) else ()
        if key not in self._executors:
            source = self._source
            if key and isinstance(source, Fusion):
                source = with_layouts(source, key)
            self._executors.put(key, Executor(source, segmenter_options=self._options))
        return self._executors[key]


def flattened(inputs: Iterable[object]) -> list[object]:
    if isinstance(inputs, torch.Tensor):
        raise TypeError("inputs must be a list; write [tensor]")
    flat: list[object] = []
    for item in inputs:
        flat += item if isinstance(item, (list, tuple)) else (item,)
    return flat


def _device(device: Device) -> torch.device | None:
    if device is None:
        return None
    return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
