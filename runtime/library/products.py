"""Dense matrix products through torch. A widened one takes halves, and gives their float32 sums."""

import math

import numpy
import torch
import torch.nn.functional as F

from shardfuse.runtime.torch_private import cpu_multiplies

# Elements. A block that has just been converted is still in the cache when it is multiplied.
_BLOCK = 1 << 18
# Each block reads the whole of the other operand, so against a tall one it is up to this wide.
_WIDE = 1 << 10
# With fewer, converting a weight takes longer than any product.
_FEWEST_WIDENED_ROWS = 4


def is_faster_widened(dtype: torch.dtype, rows: int) -> bool:
    """On a CPU with no instructions for halves, torch multiplies them 5 to 40 times slower."""
    return rows >= _FEWEST_WIDENED_ROWS and not cpu_multiplies(dtype)


def linear(
    rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, *, widens: bool
) -> torch.Tensor:
    if weight.ndim == 3:
        shape = (len(weight), *rows.shape[:-1], weight.shape[1])
        stack = rows.new_empty(shape, dtype=torch.float32 if widens else None)
        for n, part in enumerate(stack):
            part.copy_(linear(rows, weight[n], None if bias is None else bias[n], widens=widens))
        return stack
    if not widens and not _widens_for_speed(rows):
        return F.linear(rows, weight, bias)
    product = _widened(rows, weight.t())
    product = product if bias is None else product.add_(bias)
    return product if widens else product.to(rows.dtype)


def matmul(left: torch.Tensor, right: torch.Tensor, *, widens: bool) -> torch.Tensor:
    if widens:
        return _widened(left, right)
    if _widens_for_speed(left):
        return _widened(left, right).to(left.dtype)
    return F.linear(left, right.t()) if right.ndim == 2 else torch.matmul(left, right)


def _widens_for_speed(left: torch.Tensor) -> bool:
    return left.is_cpu and is_faster_widened(left.dtype, math.prod(left.shape[:-1]))


def _widened(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Only `mm` and `bmm` take an `out_dtype`, and not on the CPU."""
    if right.ndim == 1:
        return _widened(left, right[:, None]).squeeze(-1)
    if left.ndim == 1:
        return _widened(left[None], right).squeeze(-2)
    batch = numpy.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    shape = (*batch, left.shape[-2], right.shape[-1])
    if not left.numel() or not right.numel():
        return left.new_zeros(shape, dtype=torch.float32)
    if left.is_cpu:
        return in_blocks(left, right, left.new_empty(shape, dtype=torch.float32))
    if right.ndim == 2:
        return torch.mm(left.flatten(0, -2), right, out_dtype=torch.float32).view(shape)
    left, right = (x.expand(*batch, -1, -1).flatten(0, -3) for x in (left, right))
    return torch.bmm(left, right, out_dtype=torch.float32).view(shape)


def in_blocks(
    left: torch.Tensor, right: torch.Tensor, result: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """The larger operand, which may be a weight, is never held whole in float32."""
    bias = None if bias is None else bias.expand(result.shape)
    if left.numel() > right.numel():
        return in_blocks(right.mT, left.mT, result.mT, None if bias is None else bias.mT).mT
    width = max(_BLOCK // max(math.prod(right.shape[:-1]), 1), min(left.shape[-2], _WIDE))
    left = left.float()
    for start in range(0, right.shape[-1], width):
        columns = slice(start, start + width)
        block = left @ right[..., columns].float()
        result[..., columns] = block if bias is None else block.add_(bias[..., columns])
    return result
