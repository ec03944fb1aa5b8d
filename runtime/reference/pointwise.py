"""The pointwise ops in torch."""

import math
from collections.abc import Callable

import torch

from shardfuse.ir import ops
from shardfuse.runtime.torch_types import DATA_TYPES


def _divide(dividend: torch.Tensor, divisor: torch.Tensor) -> torch.Tensor:
    return torch.div(
        dividend, divisor, rounding_mode=None if DATA_TYPES[dividend.dtype].is_inexact else "trunc"
    )


def _philox(seed: torch.Tensor, offset: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    def words(bits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return bits & 0xFFFFFFFF, (bits >> 32) & 0xFFFFFFFF

    def draw(block: torch.Tensor) -> torch.Tensor:
        (a, b), (c, d), (low, high) = words(block), words(offset), words(seed)
        for step in range(10):
            (next_d, from_a), (next_b, from_c) = words(0xD2511F53 * a), words(0xCD9E8D57 * c)
            a = (from_c ^ b ^ (low + step * 0x9E3779B9)) & 0xFFFFFFFF
            c = (from_a ^ d ^ (high + step * 0xBB67AE85)) & 0xFFFFFFFF
            b, d = next_b, next_d
        is_even = index & 1 == 0
        return a.where(is_even, b).where(index & 2 == 0, c.where(is_even, d))

    return draw(index >> 2 ^ -(2**63)) << 32 | draw(index >> 2)


def _reduced(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """A step of Euclid's. torch.gcd starts with abs, which overflows on the lowest integer."""
    return torch.where(b == 0, a, a.fmod(torch.where(b == 0, 1, b)))


def _erfcinv(tensor: torch.Tensor) -> torch.Tensor:
    """erfinv(1 - x) would lose a small x."""
    result: torch.Tensor = torch.special.ndtri(tensor.double() / 2) * -math.sqrt(0.5)
    return result


def _logical_right_shift(bits: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    """After one step that clears the sign, the arithmetic shift is the logical one."""
    halved = (bits >> 1) & torch.iinfo(bits.dtype).max
    return torch.where(count == 0, bits, halved >> (count - 1))


# By name, the ops that torch lacks, or has in another sense or not for every operand.
_OWN_FORMS: dict[str, Callable[..., torch.Tensor]] = {
    "abs": lambda x: x if x.dtype is torch.bool else x.abs(),
    "gcd": lambda a, b: torch.gcd(_reduced(a, b), _reduced(b, _reduced(a, b))),
    "div": _divide,
    "erfcinv": _erfcinv,
    "logical_right_shift": _logical_right_shift,
    "philox": _philox,
}
POINTWISE: dict[ops.Op, Callable[..., torch.Tensor]] = {
    op: _OWN_FORMS.get(op.name) or getattr(torch, op.name)
    for op in ops.BY_NAME.values()
    if op.kind is ops.OpKind.POINTWISE and op not in (ops.CAST, ops.BITCAST, ops.COPY, ops.FULL)
}
