"""The stand-ins for a call's tensors and numbers."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cache
from typing import Any, NamedTuple, cast

import torch

from shardfuse.frontend.pytorch.capture.signature import dynamic_axes
from shardfuse.frontend.pytorch.graph.symbols import Symbols
from shardfuse.frontend.pytorch.placed import distribution_of
from shardfuse.frontend.pytorch.state.snapshot import Snapshot
from shardfuse.frontend.pytorch.torch_private import (
    PARAMETER_MARK,
    FakeTensor,
    FakeTensorMode,
    another_fake,
    disable_functorch,
    disable_torch_function,
)
from shardfuse.ir.tiling import ways


class HeldNumber(NamedTuple):
    """A number among the state's objects, or the size of a tensor's axis there."""

    number: int
    axis: int | None


class Inputs:
    """`varying` has the paths of the state's numbers and tensors that have been seen to change."""

    def __init__(self, varying: Collection[str]) -> None:
        self.symbols = Symbols()
        self.mode = FakeTensorMode(shape_env=self.symbols.environment, allow_non_fake_inputs=True)
        self.mode.cache_enabled = False  # Precedents do that, and an entry costs as much as its op
        self.snapshot = Snapshot(self._held_number)
        # In the order of their symbols, which follow those of the arguments.
        self.held_numbers: list[HeldNumber] = []
        # By a stand-in's id, the leaf at which its gradient arrives.
        self.leaves: dict[int, torch.Tensor] = {}
        self._varying = varying
        self._fixed_empty = cache(self._empty)  # layers have weights of the same few shapes
        with self.mode:
            self.attributes_of_a_stand_in = {*vars(torch.empty(())), PARAMETER_MARK}

    def argument(self, tensor: torch.Tensor, sizes: Sequence[bool] | torch.Tensor) -> torch.Tensor:
        """`sizes` says which axes are dynamic, or is a stand-in whose sizes this one shares."""
        if isinstance(sizes, torch.Tensor):
            leaf: torch.Tensor = another_fake(cast(FakeTensor, sizes))
            leaf.requires_grad = tensor.requires_grad
        else:
            leaf = self._leaf(tensor, sizes or ())
        made = leaf
        if isinstance(tensor, torch.nn.Parameter):
            setattr(made, PARAMETER_MARK, True)
        if tensor.requires_grad and not tensor.is_leaf:  # it may be updated in place
            with self.mode, torch.enable_grad():
                made = leaf.clone()
        self.leaves[id(made)] = leaf
        return made

    def lifted(self, tensor: torch.Tensor) -> torch.Tensor:
        """For a tensor that the function finds by itself."""
        with disable_torch_function(), disable_functorch(), torch.inference_mode(False):
            return self._lifted(tensor)

    def _lifted(self, tensor: torch.Tensor) -> torch.Tensor:
        is_dynamic = []
        if self.snapshot.path_of(tensor) in self._varying:
            number, is_dynamic = self.snapshot.numbers[id(tensor)], dynamic_axes(tensor)
            self.held_numbers += (HeldNumber(number, n) for n, x in enumerate(is_dynamic) if x)
        made = self._leaf(tensor, is_dynamic)
        self.leaves[id(made)] = made
        return made

    def _leaf(self, tensor: torch.Tensor, is_dynamic: Sequence[bool]) -> torch.Tensor:
        shape, distribution = tensor.shape, distribution_of(tensor)
        sizes = list(shape)
        for axis in (axis for axis, varies in enumerate(is_dynamic) if varies):
            ranks = ways(distribution.layout.axes[axis]) if distribution else 1
            sizes[axis] = self.symbols.size(shape[axis], ranks, is_first=axis == 0)
        device = torch.device("cpu") if tensor.is_meta else tensor.device
        empty = self._empty if any(is_dynamic) else self._fixed_empty
        made = another_fake(empty(tuple(sizes), tensor.dtype, device))
        made.requires_grad = tensor.requires_grad  # torch.func refuses the method
        return made

    def _empty(self, shape: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Any:
        with self.mode:
            return torch.empty(shape, dtype=dtype, device=device)

    def _held_number(self, path: str, value: float, number: int) -> Any:
        if path not in self._varying:
            return value
        self.held_numbers.append(HeldNumber(number, None))
        return self.symbols.number(value)
