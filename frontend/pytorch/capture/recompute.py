"""A region whose recorded ops the backward runs again. Unlike a checkpoint's, its Python runs once.

So it may have side effects, such as filling a KV cache or updating running statistics.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from shardfuse.frontend.pytorch.graph.nodes import Node, Value, copied, needed
from shardfuse.segmenter.regions import RECOMPUTED
from shardfuse.stack import with_note

if TYPE_CHECKING:
    from shardfuse.frontend.pytorch.capture.recording import Recording


def call_recomputed(recording: Recording, call: Callable[[], Any]) -> Any:
    region, first = _Region(recording), len(recording.nodes)
    hooks = torch.autograd.graph.saved_tensors_hooks(region.pack, region.unpack)
    with recording.reruns.first_run(), hooks:
        result = call()
    region.nodes = recording.nodes[first:]
    return result


class _Region:
    def __init__(self, recording: Recording) -> None:
        self.nodes: Sequence[Node] = ()  # once it has ended
        self._recording = recording
        self._saved: list[Value] = []
        self._copies: dict[Value, Value] = {}

    def pack(self, tensor: torch.Tensor) -> tuple[torch.Tensor, Value]:
        self._saved.append(value := self._recording.value(own := tensor.detach()))
        return own, value

    def unpack(self, packed: tuple[torch.Tensor, Value]) -> torch.Tensor:
        tensor, value = packed
        if not self._copies:
            kept = {x for node in self._recording.reruns.kept for x in node.results if x}
            for node in needed([x for x in self.nodes if not x.is_effect], self._saved, kept):
                source = with_note(node.source, RECOMPUTED * (not node.source.endswith(RECOMPUTED)))
                self._recording.nodes.append(replace(copied(node, self._copies), source=source))
        self._recording.assign(tensor, self._copies.get(value, value))
        return tensor
