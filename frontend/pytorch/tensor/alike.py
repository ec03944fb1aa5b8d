"""Has the ranks compare what they do outside compiled functions, where no Executor sees it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from shardfuse.frontend.pytorch.placed import Placed, is_dtensor
from shardfuse.launch.communicator import Communicator
from shardfuse.multidevice.execution.agreement import (
    agree_on_tensor,
    note_op,
    number_shard,
    takes_notes,
)

_MOST_PLAIN = 2  # a fused optimizer has a count of steps for each parameter
_NUMBERS = (bool, int, float, complex)
# One rank may well make these alone, to look at its shard.
_COPIES = ("clone", "_to_copy", "empty_like")


def compare_source(subject: str, given: torch.Tensor, team: Sequence[int], made: Placed) -> None:
    """Refuses unless the ranks of each team have made their parts from the same tensor."""
    local, shape, where = made
    if where is not None and where.mesh.size > 1 and not given.is_meta:
        fact = f"of global shape {list(shape)}, as {where.layout} on {where.mesh}"
        agree_on_tensor(job := Communicator.instance(), subject, given, team, fact)
        number_shard(job, local)


def compare_op(op: Any, arguments: Sequence[Any], named: dict[str, Any]) -> None:
    """One rank alone may work on tensors that all have whole, so those ops are left out."""
    if not takes_notes(job := Communicator.instance()):
        return
    numbers, plain, team = [], [], None
    for given in (*arguments, *named.values()):
        for x in given if type(given) is list else (given,):
            if (kind := type(x)) in _NUMBERS:
                numbers.append(x)
            elif kind is torch.Tensor:
                plain += [x] * (not x.ndim)
            elif (own := getattr(x, "_placed", None)) is not None:
                if team is None and not own.distribution.is_everywhere():
                    team = own.distribution.mesh.ranks
            elif isinstance(x, torch.Tensor) and not x.ndim and not is_dtensor(x):
                plain.append(x)  # a larger one goes through an Executor
    if team is not None and (name := _name(op)):
        note_op(job, name, numbers)
        for x in plain[-_MOST_PLAIN:]:
            agree_on_tensor(job, f"an operand of {name}", x, team, "0-d")


@cache
def _name(op: Any) -> str:
    return "" if op.overloadpacket.__name__ in _COPIES else str(op)
