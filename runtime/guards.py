"""Tells in one native call whether tensors are like those of an earlier call."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch

from shardfuse.runtime.torch_private import TensorGuards

Result = TypeVar("Result")


def guard_for(tensors: Sequence[Any]) -> Callable[..., bool]:
    """The result takes as many values, and compares their class, type, device, sizes, strides and
    `requires_grad`, and whether autocast, inference mode or a dispatch mode applies to them."""
    firsts: dict[int, int] = {}
    sources = [firsts.setdefault(id(tensor), place) for place, tensor in enumerate(tensors)]
    if len(firsts) < len(tensors):  # torch's guard fails on a tensor that comes twice
        distinct = list(firsts.values())
        repeats = [(place, first) for place, first in enumerate(sources) if place != first]
        is_alike = guard_for([tensors[place] for place in distinct])
        return lambda *given: (
            all(given[a] is given[b] for a, b in repeats)
            and is_alike(*map(given.__getitem__, distinct))
        )
    sizes, strides = [list(x.shape) for x in tensors], [list(x.stride()) for x in tensors]
    guards = TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    check: Callable[..., bool] = guards.check
    return check


class Memo(Generic[Result]):
    """Keeps a function's result while its tensors are alike, as a model's weights stay for good.

    Between decoded tokens they leave the processor's cache, and reading each from Python is slow.
    """

    def __init__(self, function: Callable[[Sequence[Any]], Result]) -> None:
        self._function = function
        self._latest: tuple[int, Callable[..., bool], Result] | None = None

    def __call__(self, tensors: Sequence[Any]) -> Result:
        if self._latest is not None:
            count, is_alike, result = self._latest
            if count == len(tensors) and is_alike(*tensors):
                return result
        result = self._function(tensors)
        if all(isinstance(x, torch.Tensor) for x in tensors):
            self._latest = len(tensors), guard_for(tensors), result
        return result
