"""Gives ranks the same initial values."""

import torch

from shardfuse.frontend.pytorch.placed import placed
from shardfuse.launch.communicator import Communicator


def from_first(tensor: torch.Tensor, team: tuple[int, ...]) -> torch.Tensor:
    """A copy with the values of the team's first rank. The caller's tensor stays as it is."""
    is_sharded = placed(tensor).distribution is not None
    if len(team) < 2 or tensor.is_meta or not tensor.numel() or is_sharded:
        return tensor
    job = Communicator.instance()
    device = job.device() if tensor.is_cuda else tensor.device
    own = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    if job.rank() == team[0]:
        own.copy_(tensor.detach())
    job.broadcast(own.view(-1), team, "for a module's initial values")
    return own.to(tensor.device).requires_grad_(tensor.requires_grad)
