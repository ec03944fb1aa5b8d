"""A shard as the boxes that torch.distributed.checkpoint writes and reads."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from shardfuse.errors import CommunicationError
from shardfuse.frontend.pytorch.placed import Placed
from shardfuse.launch.communicator import Communicator


def boxes(tensor: Placed) -> dict[torch.Size, torch.Tensor]:
    """Views of the local tensor, by where each starts in the whole."""
    local, shape, distribution = tensor
    assert distribution is not None
    if not distribution.is_held():
        return {}
    if 0 in shape:
        return {torch.Size([0] * len(shape)): local.new_empty(shape)}

    def runs(ranges: tuple[range, ...]) -> list[tuple[int, slice]]:
        ends = zip(ranges, itertools.accumulate(map(len, ranges)), strict=True)
        return [(run.start, slice(end - len(run), end)) for run, end in ends]

    return {
        torch.Size(start for start, _ in box): local[tuple(span for _, span in box)]
        for box in itertools.product(*map(runs, distribution.region(shape).axes))
    }


def chunk_list(tensor: Placed) -> list[Any]:
    from torch.distributed.checkpoint import ChunkStorageMetadata

    if Communicator.instance().size() > 1 and not torch.distributed.is_initialized():
        raise CommunicationError(
            "torch.distributed.checkpoint has no process group, and would take this rank for the "
            "whole job; call Communicator.instance().process_group() first, or use "
            "shardfuse.save_checkpoint and load_checkpoint"
        )
    return [ChunkStorageMetadata(start, box.shape) for start, box in boxes(tensor).items()]


def write_items(name: str, tensor: Placed) -> list[Any]:
    from torch.distributed.checkpoint import metadata, planner

    properties, shape = metadata.TensorProperties(tensor.local.dtype), torch.Size(tensor.shape)
    return [
        planner.WriteItem(
            metadata.MetadataIndex(name, chunk.offsets),
            planner.WriteItemType.SHARD,
            tensor_data=planner.TensorWriteData(chunk, properties, shape),
        )
        for chunk in chunk_list(tensor)
    ]
