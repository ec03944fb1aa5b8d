"""Evaluates a Fusion op by op with torch, on whole tensors. It is the oracle, never a fallback."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import torch

from shardfuse.ir import ops
from shardfuse.ir.dtypes import DataType
from shardfuse.ir.extent import Sizes, Symbolic, evaluate, evaluate_all
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.ir.graph.values import Expr, Scalar, Val
from shardfuse.ir.ops.shapes import POSITION
from shardfuse.ir.transforms.root_domain import memory_order, root_to_logical
from shardfuse.runtime.library.calls import LIBRARY
from shardfuse.runtime.library.seeds import derived, draw_seed
from shardfuse.runtime.torch_types import DATA_TYPES, TORCH_DTYPES


def _divide(dividend: torch.Tensor, divisor: torch.Tensor) -> torch.Tensor:
    return torch.div(
        dividend, divisor, rounding_mode=None if DATA_TYPES[dividend.dtype].is_inexact else "trunc"
    )


def _product(tensor: torch.Tensor, axes: Sequence[int]) -> torch.Tensor:
    for axis in sorted(axes, reverse=True):
        tensor = tensor.prod(axis)
    return tensor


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
_POINTWISE: dict[ops.Op, Callable[..., torch.Tensor]] = {
    op: _OWN_FORMS.get(op.name) or getattr(torch, op.name)
    for op in ops.BY_NAME.values()
    if op.kind is ops.OpKind.POINTWISE and op not in (ops.CAST, ops.BITCAST, ops.COPY, ops.FULL)
}
_READS_THE_SIGN = ops.REAL_ONLY | {ops.CAST, ops.ABS, ops.DIV, ops.POW, ops.GCD, *ops.SHIFTS}
_REDUCTIONS: dict[ops.Op, Callable[[torch.Tensor, tuple[int, ...]], torch.Tensor]] = {
    ops.SUM: torch.sum,
    ops.PROD: _product,
    ops.MAX: torch.amax,
    ops.MIN: torch.amin,
}


def evaluate_reference(
    fusion: Fusion,
    inputs: Sequence[torch.Tensor | complex],
    known: Sizes | None = None,
    drawn: torch.Tensor | None = None,
) -> list[torch.Tensor]:
    """An update in place leaves its input alone, and is returned like any other output.

    `known` has sizes that the inputs do not show, and `drawn` is a seed to use.
    """
    device = next((x.device for x in inputs if isinstance(x, torch.Tensor)), torch.device("cpu"))
    values: dict[Val, torch.Tensor] = {}
    sizes = dict(known or {})
    for value, argument in zip(fusion.inputs(), inputs, strict=True):
        values[value] = torch.as_tensor(
            argument, dtype=TORCH_DTYPES[value.data_type], device=device
        )
        if isinstance(value, TensorView):
            sizes.update(zip(map(str, value.extents), values[value].shape, strict=True))
        elif isinstance(argument, int):
            sizes[value.name] = argument

    def read(value: Val) -> torch.Tensor:
        if value in values:
            return values[value]
        assert isinstance(value, Scalar)
        number = evaluate(value.value, sizes) if isinstance(value.value, Symbolic) else value.value
        return torch.tensor(number, dtype=TORCH_DTYPES[value.data_type], device=device)

    seed = cache(lambda: torch.tensor(draw_seed(), device=device) if drawn is None else drawn)
    for expr in fusion.exprs():
        given = _computable(expr.op, [read(value) for value in expr.inputs])
        computed = [seed()] if expr.op is ops.SEED else _evaluate(expr, given, sizes, device)
        if expr.op is ops.SEED and (number := evaluate(expr.attrs.count, {})):
            computed = [torch.tensor(derived(int(seed()), number), device=device)]
        for value, result in zip(expr.outputs, computed, strict=True):
            values[value] = _in_memory_order(_converted(result, value.data_type), value)
    return [values[tensor] for tensor in fusion.outputs()]


def _computable(op: ops.Op, given: list[torch.Tensor]) -> list[torch.Tensor]:
    """The operands in other types, where torch has few ops for their own."""
    if op is ops.BITCAST:
        return given
    unsigned = (x for x in given if x.dtype is torch.uint64)
    if op not in _READS_THE_SIGN or all((x.long() >= 0).all() for x in unsigned):
        given = [x.long() if x.dtype is torch.uint64 else x for x in given]
    return [x.float() if DATA_TYPES[x.dtype].is_float8 else x for x in given]


def _converted(tensor: torch.Tensor, dtype: DataType) -> torch.Tensor:
    if tensor.is_complex() and not dtype.is_complex and dtype is not DataType.Bool:
        tensor = tensor.real  # torch would warn
    return tensor.to(TORCH_DTYPES[dtype])


def _from_root(tensor: torch.Tensor, result: TensorView, sizes: Sizes) -> torch.Tensor:
    for step in root_to_logical(result.domain()):
        is_permute = step.op is ops.PERMUTE
        tensor = (
            tensor.permute(step.axes)
            if is_permute
            else tensor.reshape(evaluate_all(step.shape, sizes))
        )
    return tensor


def _in_memory_order(tensor: torch.Tensor, value: Val) -> torch.Tensor:
    """With the strides of the allocation domain, if there is one; a view, if it has them."""
    if not isinstance(value, TensorView) or value.domain().allocation is None:
        return tensor
    return _ordered(tensor, memory_order(value))


def _ordered(tensor: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    return tensor.permute(order).contiguous().permute([order.index(n) for n in range(len(order))])


def _evaluate(
    expr: Expr, inputs: Sequence[torch.Tensor], sizes: Sizes, device: torch.device
) -> Sequence[torch.Tensor]:
    op, attrs, result = expr.op, expr.attrs, expr.outputs[0]
    shape = evaluate_all(result.extents, sizes) if isinstance(result, TensorView) else ()
    if op in LIBRARY:
        return LIBRARY[op](inputs, attrs.resized(lambda n: evaluate(n, sizes)), len(expr.outputs))
    if op in _POINTWISE:
        return [_POINTWISE[op](*inputs)]
    if op in (ops.MAX, ops.MIN) and result.data_type is DataType.Bool:  # these may be empty
        return [(torch.any if op is ops.MAX else torch.all)(inputs[0], attrs.axes)]
    if op in _REDUCTIONS:
        return [_REDUCTIONS[op](inputs[0], attrs.axes)]
    match op:
        case ops.BITCAST:
            return [inputs[0].view(TORCH_DTYPES[result.data_type])]
        case ops.SET:
            assert isinstance(result, TensorView)
            return [_from_root(inputs[0], result, sizes)]
        case ops.CAST | ops.COPY | ops.SEGMENT_SET | ops.FULL | ops.EXPAND | ops.ASSIGN:
            return [inputs[0].expand(shape)]
        case ops.RESHAPE | ops.BROADCAST | ops.SQUEEZE:
            return [inputs[0].reshape(shape)]
        case ops.PERMUTE:
            return [inputs[0].permute(attrs.axes)]
        case ops.SLICE:
            spans = zip(evaluate_all(attrs.offsets, sizes), shape, strict=True)
            return [inputs[0][tuple(slice(start, start + size) for start, size in spans)]]
        case ops.IOTA:
            total = torch.zeros(shape, dtype=torch.int64, device=device)
            for axis, term in enumerate(attrs.offsets or (POSITION,)):
                steps = torch.arange(shape[axis], device=device)
                total.movedim(axis, -1).add_(steps * evaluate(term, {**sizes, str(POSITION): 1}))
            return [total]
        case ops.ORDERED_COPY:
            return [_ordered(inputs[0], attrs.axes or inputs[-1].dim_order())]
        case ops.SCATTER:
            return [inputs[2].scatter(attrs.axes[0], inputs[0].long(), inputs[1])]
        case ops.CAT:
            return [torch.cat(list(inputs), attrs.axes[0])]
        case ops.INDEX_SELECT:
            return [
                inputs[1].index_select(attrs.axes[0], inputs[0].flatten().long()).reshape(shape)
            ]
        case ops.GATHER:
            return [inputs[1].gather(attrs.axes[0], inputs[0].long())]
        case ops.SCATTER_ADD:
            return [inputs[2].scatter_add(attrs.axes[0], inputs[0].long(), inputs[1])]
        case ops.ONE_HOT:
            return [inputs[0].long().unsqueeze(-1) == torch.arange(shape[-1], device=device)]
        case ops.CSR_ROWS:
            entries = torch.arange(shape[0], device=device)
            return [torch.searchsorted(inputs[0].contiguous(), entries, right=True) - 1]
        case ops.WELFORD:
            mean = inputs[0].mean(attrs.axes, keepdim=True)
            return [mean.reshape(shape), (inputs[0] - mean).square().sum(attrs.axes)]
    raise AssertionError(f"{op} is not an op of a user's Fusion")
