"""Copies to a GPU that the host does not wait for."""

import torch


def may_not_wait(source: torch.Tensor, target: torch.device) -> bool:
    """Pageable memory has been read when the copy returns. Pinned memory is read later."""
    return target.type == "cuda" and source.is_cpu and not source.is_pinned()


def uploaded(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.to(device, non_blocking=may_not_wait(tensor, device))
