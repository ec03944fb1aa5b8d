"""Gives each gradient the form of its tensor: plain for a plain one, and sharded like a leaf.

Outside a compiled function the backward runs op by op, and each gradient is sharded as it comes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.hooks import unserializable_hook

from shardfuse.frontend.pytorch.graph.nodes import RECORDING
from shardfuse.frontend.pytorch.placed import Distribution, is_dtensor, placed
from shardfuse.frontend.pytorch.torch_private import (
    HOOK_KEY,
    base_of,
    hook_first,
    is_in_custom_forward,
)
from shardfuse.multidevice.execution.agreement import serial_of

# Moves a gradient, differentiably, to its tensor's distribution. It gets that one's serial too.
Move = Callable[[torch.Tensor, Distribution | None, int], torch.Tensor]


def settle_gradients(operands: Sequence[torch.Tensor], move: Move) -> None:
    """For the operands of an op that has a ShardedTensor among them."""
    has_grad = torch.is_grad_enabled()
    for tensor in operands if has_grad or is_in_custom_forward() else ():
        if not tensor.requires_grad or is_dtensor(tensor):
            continue
        where, base = getattr(tensor, "_distribution", None), base_of(tensor)
        if base is not None and base.requires_grad:
            # Asking for its node may make that again, which fails if sharded, or without grad.
            needs_hook = where is None and has_grad
        else:
            needs_hook = where is None or tensor.is_leaf
        if needs_hook:
            serial = serial_of(placed(tensor).local) if where and where.mesh.data_parallel else 0
            hook = partial(_settled, move, where, serial)
            hook_first(tensor, HOOK_KEY, unserializable_hook(hook))


def _settled(move: Move, where: Distribution | None, serial: int, gradient: Any) -> object:
    is_real = gradient is not None and RECORDING.get() is None
    return move(gradient, where, serial) if is_real else None
