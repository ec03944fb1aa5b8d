"""The class in which a caller gets a compiled function's results."""

from collections.abc import Callable

import torch

from shardfuse.frontend.pytorch.graph.trees import Flattener
from shardfuse.frontend.pytorch.placed import Placed, is_dtensor
from shardfuse.frontend.pytorch.tensor.moves import as_dtensor, remember_mesh
from shardfuse.frontend.pytorch.tensor.sharded_tensor import ShardedTensor, wrap

# Makes what the user gets from a rank's part.
Kind = Callable[[Placed], torch.Tensor]


def kind_for(arguments: Flattener, has_out_specs: bool) -> Kind:
    """ShardedTensors inside an object do not choose it."""
    kind: Kind = as_sharded if has_out_specs else as_plain
    for place, leaf in enumerate(arguments.leaves):
        if isinstance(leaf, ShardedTensor):
            kind = as_sharded if kind is as_plain and place not in arguments.inner else kind
        elif type(leaf) is not torch.Tensor and is_dtensor(leaf):
            remember_mesh(leaf.device_mesh)
            kind = as_dtensor
    return kind


def kind_of(tensor: torch.Tensor) -> Kind:
    return as_dtensor if is_dtensor(tensor) else as_sharded


def as_plain(tensor: Placed) -> torch.Tensor:
    """State inside an object, such as a KV cache, stays in its shards."""
    where = tensor.distribution
    return tensor.local if where is None or where.is_everywhere() else wrap(tensor)


def as_sharded(tensor: Placed) -> torch.Tensor:
    return tensor.local if tensor.distribution is None else wrap(tensor)
