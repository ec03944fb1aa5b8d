"""What a capture may assume of an argument's values, and each call then tests."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from shardfuse.frontend.pytorch.torch_private import version_of
from shardfuse.runtime.torch_private import assert_async

Test = Callable[[torch.Tensor], torch.Tensor]
# For each tensor on a GPU: its version, the test, and the answer.
_ANSWERS = WeakIdKeyDictionary()


def is_all_ones(tensor: torch.Tensor) -> torch.Tensor:
    """As a padding mask that pads nothing is."""
    return (tensor == 1).all()


def is_counting(tensor: torch.Tensor) -> torch.Tensor:
    """As the positions of one sequence to a row are."""
    return (tensor.long().diff() == 1).all()


class Assumption(NamedTuple):
    place: int  # among the capture's inputs
    test: Test
    answer: bool


def passes(test: Test, tensor: torch.Tensor) -> bool:
    """The host waits for a GPU only for a tensor that it has not read before."""
    if type(tensor) is not torch.Tensor or tensor.is_meta:  # it has no values, or only a shard's
        return False
    if not tensor.is_cuda or tensor.is_inference():
        return bool(test(tensor))
    *asked, answer = _ANSWERS.get(tensor, (None, False))
    if asked != [version_of(tensor), test]:
        _ANSWERS[tensor] = version_of(tensor), test, (answer := bool(test(tensor)))
    elif answer:  # a write through .data leaves the version as it was
        assert_async(test(tensor), "a mask was changed behind torch's back; pass a new one")
    return bool(answer)
