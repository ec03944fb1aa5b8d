"""Whole state dicts, for libraries that save from one rank and load on all.

Their files are then those of one device, and load under any sharding.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from shardfuse.frontend.pytorch.files.weight_files import identity_of
from shardfuse.frontend.pytorch.specs import P
from shardfuse.frontend.pytorch.tensor.sharded_tensor import ShardedTensor, shard
from shardfuse.runtime.torch_private import tree_map_only


def is_sharded(owner: object) -> bool:
    """Of a module or an optimizer."""
    tensors: Iterable[object] = ()
    if isinstance(owner, torch.nn.Module):
        tensors = owner.parameters()
    elif isinstance(owner, Optimizer):
        tensors = _parameters(owner)
    return any(isinstance(x, ShardedTensor) for x in tensors)


@torch.no_grad()
def gathered(state: Any, keeps: bool = True) -> Any:
    """On the CPU, with its ties. Every rank calls it, and holds the result only if it `keeps`."""
    wholes: dict[object, torch.Tensor | None] = {}

    def whole(tensor: ShardedTensor) -> torch.Tensor | None:
        if (key := identity_of(tensor)) not in wholes:
            full = tensor.full()
            wholes[key] = full.cpu() if keeps else None
        return wholes[key]

    return tree_map_only(ShardedTensor, whole, state)


@contextmanager
def giving(owner: Any, state: Any) -> Iterator[None]:
    """Meanwhile, this is what the owner's `state_dict()` returns."""
    vars(owner)["state_dict"] = lambda: state
    try:
        yield
    finally:
        del vars(owner)["state_dict"]


def shard_loaded_state(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """A hook before `load_state_dict`. What has its parameter's shape is split like that."""
    keys = (key for group in saved["param_groups"] for key in group["params"])
    state = dict(saved["state"])
    for key, parameter in zip(keys, _parameters(optimizer), strict=False):  # torch compares them
        if key in state:
            state[key] = {name: _like(parameter, name, x) for name, x in state[key].items()}
    return saved | {"state": state}


def _like(parameter: torch.Tensor, name: str, value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or isinstance(value, ShardedTensor):
        return value
    is_alike = value.shape == parameter.shape and name != "step"
    if not isinstance(parameter, ShardedTensor) or not (is_alike or value.ndim):
        return value.clone()  # it may be mapped from a file that a later save replaces
    return shard(value.to(parameter.device), parameter.mesh, (is_alike and parameter.spec) or P())


def _parameters(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])
