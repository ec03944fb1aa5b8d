"""MPI has no half types, so their sums are reductions of our own on 16-bit integers."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from shardfuse.launch.transport import Collective

HALVES = (torch.bfloat16, torch.float16)


@cache  # a process may make only a few ops
def half_sums(mpi: Any) -> dict[str, Any]:
    """By the names that `as_integers` gives."""
    return {f"sum of {x}": mpi.Op.Create(partial(_add, x), commute=True) for x in HALVES}


def as_integers(
    collective: Collective, send: torch.Tensor, receive: torch.Tensor
) -> tuple[Collective, torch.Tensor, torch.Tensor]:
    named = replace(collective, reduction=f"{collective.reduction} of {receive.dtype}")
    return named, send.view(torch.int16), receive.view(torch.int16)


def _add(dtype: torch.dtype, addend: Any, total: Any, datatype: Any) -> None:
    if len(total):
        torch.frombuffer(total, dtype=dtype).add_(torch.frombuffer(addend, dtype=dtype))
