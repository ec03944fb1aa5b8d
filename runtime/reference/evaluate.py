"""Walks a Fusion, and computes each Expr on whole tensors."""

from collections.abc import Callable, Sequence
from functools import cache

import torch

from shardfuse.ir import ops
from shardfuse.ir.dtypes import DataType
from shardfuse.ir.extent import Sizes, Symbolic, evaluate, evaluate_all
from shardfuse.ir.graph.computed_sizes import compute
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.ir.graph.values import Expr, Scalar, Val
from shardfuse.ir.ops.attrs import (
    POSITION,
    AxesAttrs,
    CheckAttrs,
    FormulaAttrs,
    SeedAttrs,
    SliceAttrs,
)
from shardfuse.ir.transforms.root_domain import memory_order, root_to_logical
from shardfuse.runtime.reference.library import DEFINITIONS
from shardfuse.runtime.reference.pointwise import POINTWISE
from shardfuse.runtime.seeds import derived, draw_seed
from shardfuse.runtime.torch_private import assert_async
from shardfuse.runtime.torch_types import DATA_TYPES, TORCH_DTYPES


def _product(tensor: torch.Tensor, axes: Sequence[int]) -> torch.Tensor:
    for axis in sorted(axes, reverse=True):
        tensor = tensor.prod(axis)
    return tensor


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
    numbers = {value.name: x for value, x in zip(fusion.inputs(), inputs, strict=True)}
    sizes |= compute(fusion.computed_sizes, sizes, numbers)

    def read(value: Val) -> torch.Tensor:
        if value in values:
            return values[value]
        assert isinstance(value, Scalar)
        number = evaluate(value.value, sizes) if isinstance(value.value, Symbolic) else value.value
        return torch.tensor(number, dtype=TORCH_DTYPES[value.data_type], device=device)

    seed = cache(lambda: torch.tensor(draw_seed(), device=device) if drawn is None else drawn)
    for expr in fusion.exprs():
        if expr.op is not ops.SEED:
            given = _computable(expr.op, [read(value) for value in expr.inputs])
            computed = _evaluate(expr, given, sizes, device)
        elif number := expr.attrs_as(SeedAttrs).number:
            computed = [torch.tensor(derived(int(seed()), number), device=device)]
        else:
            computed = [seed()]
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
        if isinstance(step.attrs, AxesAttrs):
            tensor = tensor.permute(step.attrs.axes)
        tensor = tensor.reshape(evaluate_all(step.shape, sizes))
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
    op, result = expr.op, expr.outputs[0]
    shape = evaluate_all(result.extents, sizes) if isinstance(result, TensorView) else ()
    if op in DEFINITIONS:
        return DEFINITIONS[op](expr.attrs.resized(lambda size: evaluate(size, sizes)), *inputs)
    if op in POINTWISE:
        return [POINTWISE[op](*inputs)]
    if op in (ops.MAX, ops.MIN) and result.data_type is DataType.Bool:  # these may be empty
        return [(torch.any if op is ops.MAX else torch.all)(inputs[0], expr.axes)]
    if op in _REDUCTIONS:
        return [_REDUCTIONS[op](inputs[0], expr.axes)]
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
        case ops.CHECK:
            assert_async(inputs[1].all(), expr.attrs_as(CheckAttrs).complaint)
            return [inputs[0]]
        case ops.PERMUTE:
            return [inputs[0].permute(expr.axes)]
        case ops.SLICE:
            spans = zip(evaluate_all(expr.attrs_as(SliceAttrs).starts, sizes), shape, strict=True)
            return [inputs[0][tuple(slice(start, start + size) for start, size in spans)]]
        case ops.IOTA:
            total = torch.zeros(shape, dtype=torch.int64, device=device)
            for axis, term in enumerate(expr.attrs_as(FormulaAttrs).formulas or (POSITION,)):
                steps = torch.arange(shape[axis], device=device)
                total.movedim(axis, -1).add_(steps * evaluate(term, {**sizes, str(POSITION): 1}))
            return [total]
        case ops.ORDERED_COPY:
            return [_ordered(inputs[0], expr.axes or inputs[-1].dim_order())]
        case ops.SCATTER:
            return [inputs[2].scatter(expr.axis, inputs[0].long(), inputs[1])]
        case ops.CAT:
            return [torch.cat(list(inputs), expr.axis)]
        case ops.INDEX_SELECT:
            return [inputs[1].index_select(expr.axis, inputs[0].flatten().long()).reshape(shape)]
        case ops.GATHER:
            return [inputs[1].gather(expr.axis, inputs[0].long())]
        case ops.SCATTER_ADD:
            return [inputs[2].scatter_add(expr.axis, inputs[0].long(), inputs[1])]
        case ops.ONE_HOT:
            return [inputs[0].long().unsqueeze(-1) == torch.arange(shape[-1], device=device)]
        case ops.CSR_ROWS:
            entries = torch.arange(shape[0], device=device)
            return [torch.searchsorted(inputs[0].contiguous(), entries, right=True) - 1]
        case ops.WELFORD:
            mean = inputs[0].mean(expr.axes, keepdim=True)
            return [mean.reshape(shape), (inputs[0] - mean).square().sum(expr.axes)]
    raise AssertionError(f"{op} is not an op of a user's Fusion")
