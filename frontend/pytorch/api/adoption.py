"""Parameters that a module gains after `parallelize`, as adapters are, become ShardedTensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from shardfuse.frontend.pytorch.specs import P
from shardfuse.frontend.pytorch.tensor.initial import from_first
from shardfuse.frontend.pytorch.tensor.sharded_tensor import shard
from shardfuse.ir.mesh import DeviceMesh
from shardfuse.launch.communicator import Communicator
from shardfuse.multidevice.execution.agreement import agree
from shardfuse.multidevice.execution.dry_run import DryRun


def adopt(new: Mapping[str, nn.Parameter], meshes: Sequence[DeviceMesh]) -> None:
    """They are replicated on the first mesh with the first rank's values, as `parallelize` would
    have made them. They stay the same objects, which an optimizer may hold."""
    job, team = Communicator.instance(), tuple(sorted({x for mesh in meshes for x in mesh.ranks}))
    if new and len(team) > 1 and not isinstance(job, DryRun):
        facts = [f"{name} is {x.dtype} of shape {list(x.shape)}" for name, x in new.items()]
        agree(job, "taking in a parallelized module's new parameters", facts)
    if isinstance(job, DryRun) or job.rank() not in team:
        team = ()
    for parameter in new.values():
        become(parameter, shard(from_first(parameter, team), meshes[0], P()))


def become(parameter: nn.Parameter, sharded: torch.Tensor) -> None:
    torch.utils.swap_tensors(parameter, nn.Parameter(sharded.detach(), parameter.requires_grad))
