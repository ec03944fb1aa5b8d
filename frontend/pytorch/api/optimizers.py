"""Hooks for the few optimizer steps that would go wrong, or be slow, with a parallelized module.

An optimizer is made without our knowledge, so the hooks are global. For any other step they return
at once: the first at the optimizer's class, and the second at its first gradient.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch.optim import LBFGS, Adam, AdamW, Optimizer, SparseAdam
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from shardfuse.errors import InputError
from shardfuse.frontend.pytorch.placed import Distribution, distribution_of
from shardfuse.frontend.pytorch.tensor.moves import moved
from shardfuse.frontend.pytorch.tensor.replicas import averaged
from shardfuse.frontend.pytorch.tensor.sharded_tensor import ShardedTensor
from shardfuse.frontend.pytorch.tensor.torch_private import accumulation_hooks_of
from shardfuse.frontend.pytorch.torch_private import count_hooks, hooks_of
from shardfuse.ir.graph.layout import Layout
from shardfuse.ir.mesh import DeviceMesh

# On a parameter that `parallelize` has copied. A weak reference would stop torch from swapping it.
_COPIED = "_shardfuse_copied"
# The groups whose `fused` is set just for the step that is under way.
_FUSED: weakref.WeakKeyDictionary[Optimizer, list[dict[str, Any]]] = weakref.WeakKeyDictionary()


def watch_optimizers(originals: Mapping[str, torch.Tensor]) -> None:
    """For the tensors of a module that has just been copied."""
    _register_hooks()
    trained = {name: x for name, x in originals.items() if x.requires_grad}
    for tensor in trained.values():
        setattr(tensor, _COPIED, True)
    if hooked := [name for name, x in trained.items() if _has_hooks(x)]:
        warnings.warn(
            f"{hooked[0]} has a gradient hook, which its copy does not get; register it on the "
            "parameter of the module that parallelize returns",
            stacklevel=3,
        )


def _has_hooks(tensor: torch.Tensor) -> bool:
    return bool(count_hooks(hooks_of(tensor)) or accumulation_hooks_of(tensor))


@cache
def _register_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _before_step(optimizer: Optimizer, arguments: Any, named: dict[str, Any]) -> Any:
    """`arguments` begin with the optimizer itself."""
    if type(optimizer) in (Adam, AdamW):
        for group in filter(_is_as_good_fused, optimizer.param_groups):
            group["fused"] = True
            _FUSED.setdefault(optimizer, []).append(group)
    if not isinstance(optimizer, (LBFGS, SparseAdam)):
        return None
    meshes = [x.mesh for x in _parameters(optimizer) if isinstance(x, ShardedTensor)]
    if meshes and isinstance(optimizer, SparseAdam):
        raise InputError(
            "SparseAdam needs sparse gradients, and those of a ShardedTensor are dense, also under "
            "sparse=True; use Adam, or SGD or Adagrad, whose steps are the same for both kinds"
        )
    mesh = next((x for x in meshes if x.data_parallel), None)
    closure = named.get("closure", *arguments[1:2])
    if mesh is None or closure is None:
        return None
    return (optimizer,), {**named, "closure": partial(_mean_loss, closure, mesh)}


def _is_as_good_fused(group: dict[str, Any]) -> bool:
    """Whether the choice is left to torch, and its fused kernel keeps the same state and precision.

    That makes one pass over memory, where the default makes nine.
    """
    if (group["fused"], group["foreach"]) != (None, None):
        return False
    if group["capturable"] or group["differentiable"]:
        return False
    are_numbers = not any(map(torch.is_tensor, (group["lr"], *group["betas"])))
    return are_numbers and all(
        type(x) is ShardedTensor and x.is_cpu and x.dtype in (torch.float32, torch.float64)
        for x in group["params"]
    )


def _mean_loss(closure: Callable[[], Any], mesh: DeviceMesh) -> torch.Tensor:
    """LBFGS branches on the loss, so all replicas need the one whose gradient they have."""
    loss = closure()
    own = loss if isinstance(loss, torch.Tensor) else torch.tensor(loss, dtype=torch.float64)
    if distribution_of(own) is not None:
        return own
    where = Distribution.of(Layout.replicated(mesh, own.ndim))
    return moved(averaged(own, where, "the loss of LBFGS"), None).local


def _after_step(optimizer: Optimizer, *_: object) -> None:
    """Only now has a closure made the gradients."""
    for group in _FUSED.pop(optimizer, ()):
        group["fused"] = None
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None:
                return
    if any(hasattr(x, _COPIED) for x in _parameters(optimizer)):
        warnings.warn(
            f"this {type(optimizer).__name__} has no gradients, and trains nothing: it holds the "
            "parameters of a module that parallelize has copied. Make the optimizer from the "
            "module that parallelize returns",
            stacklevel=3,
        )


def _parameters(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])
