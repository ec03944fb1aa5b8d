"""Modules whose tensors are on the meta device, and so have no values yet."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from shardfuse.errors import InputError
from shardfuse.frontend.pytorch.placed import Placed, placed
from shardfuse.frontend.pytorch.tensor.sharded_tensor import ShardedTensor, user_attributes, wrap
from shardfuse.launch.communicator import Communicator
from shardfuse.multidevice.execution.dry_run import DryRun

# transformers' `init_weights` skips the modules and tensors that have this attribute.
INITIALIZED_MARK = "_is_hf_initialized"


def install_to_empty(module: nn.Module) -> None:
    for each in module.modules():
        vars(each)["to_empty"] = partial(to_empty, each)


def to_empty(module: nn.Module, *, device: Any, recurse: bool = True) -> nn.Module:
    """Unlike torch's, it keeps ties, and the values of tensors that have any, as buffers may.

    New floats are NaN, so that a tensor that nothing initializes shows, and alike on all ranks.
    """
    target = torch.empty(0, device=device).device
    unmark(module.modules() if recurse else [module])
    for tensor in [*module.parameters(recurse), *module.buffers(recurse)]:
        if (old := placed(tensor).local).device == target:
            continue
        new = reallocate(tensor, target)
        if old.is_meta:
            vars(tensor).pop(INITIALIZED_MARK, None)
            new.fill_(math.nan if new.is_floating_point() or new.is_complex() else 0)
        else:
            new.copy_(old.detach())
    return module


def unmark(modules: Iterable[nn.Module]) -> None:
    """transformers also marks a module that it has initialized on the meta device, to no effect."""
    for module in modules:
        vars(module).pop(INITIALIZED_MARK, None)


def reallocate(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """In place, so that ties and references to it hold. Returns this rank's new memory."""
    local, shape, where = placed(tensor)
    made = memory = torch.empty_like(local, device=device)
    if isinstance(tensor, ShardedTensor):
        made = wrap(Placed(memory, shape, where), tensor.spec)
    if isinstance(tensor, nn.Parameter):
        made = nn.Parameter(made, tensor.requires_grad)
    vars(made).update(user_attributes(tensor))
    torch.utils.swap_tensors(tensor, made)
    return placed(tensor).local.detach()


def reallocate_for_loading(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A later `init_weights` leaves it alone."""
    local = reallocate(tensor, device)
    setattr(tensor, INITIALIZED_MARK, True)
    return local


def refuse_meta(module: nn.Module) -> None:
    """A dry run needs no values."""
    tensors = [*module.named_parameters(), *module.named_buffers()]
    names = [name for name, tensor in tensors if tensor.is_meta]
    if names and not isinstance(Communicator.instance(), DryRun):
        raise InputError(
            f"{names[0]} is on the meta device, so it has no values ({len(names)} of the model's "
            f"{len(tensors)} tensors are). Load them with shardfuse.load_safetensors, or call "
            "model.to_empty(device=...) and then initialize them, as model.init_weights() does"
        )
