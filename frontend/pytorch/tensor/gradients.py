"""Gives each gradient the form of its tensor: plain for a plain one, and sharded like a leaf.

Outside a compiled function the backward runs op by op, and each gradient is sharded as it comes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.utils.hooks import unserializable_hook

from shardfuse.frontend.pytorch.graph.nodes import RECORDING
from shardfuse.frontend.pytorch.placed import Distribution, is_dtensor
from shardfuse.frontend.pytorch.torch_private import (
    HOOK_KEY,
    base_of,
    hook_first,
    is_in_custom_forward,
)

# Moves a tensor, differentiably, to a distribution, or to a plain tensor.
Move = Callable[[torch.Tensor, Distribution | None], torch.Tensor]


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
            hook_first(tensor, HOOK_KEY, unserializable_hook(partial(_settled, move, where)))


def _settled(move: Move, where: Distribution | None, gradient: torch.Tensor | None) -> object:
    return None if gradient is None or RECORDING.get() is not None else move(gradient, where)
