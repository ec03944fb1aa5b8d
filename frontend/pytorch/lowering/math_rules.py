"""ATen's elementwise ops, new tensors, reductions and matrix products."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any

from shardfuse.frontend.pytorch.lowering.site import Rules, Site, decline_if, fitting, unreshaped
from shardfuse.frontend.pytorch.torch_private import overload_of
from shardfuse.ir import ops
from shardfuse.ir.dtypes import DataType, Kind
from shardfuse.ir.extent import product
from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.ir.ops.attrs import CheckAttrs

RULES = Rules()
DRAWN_IN_KERNELS = (
    *("rand", "rand_like", "uniform", "bernoulli"),
    *("randn", "randn_like", "normal_functional"),
)

# fd.ops has these under the same names. The first lot compute in their result's type.
_ARITHMETIC = (
    *(op.name for op in ops.FLOATING_UNARY if op.name != "erfcinv"),
    *("neg", "relu", "silu", "ceil", "floor", "trunc", "frac", "sign", "mul", "fmod", "remainder"),
    *("atan2", "minimum", "maximum", "lerp", "gcd", "bitwise_and", "bitwise_or", "bitwise_xor"),
    *("bitwise_not", "bitwise_left_shift", "bitwise_right_shift"),
)
_OF_OWN_TYPE = (
    *("abs", "eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or", "logical_not"),
    *("isnan", "isinf", "isposinf", "isneginf", "signbit", "complex"),
)


def _arithmetic(name: str, at: Site, *given: Any) -> Any:
    return getattr(at.ops, name)(*map(at.computed, given))


def _of_own_type(name: str, at: Site, *given: Any) -> Any:
    decline_if(name == "abs" and at.dtype is DataType.Bool)
    for x, number in itertools.permutations(given, 2):
        if isinstance(x, TensorView) and isinstance(number, int):
            fitting(number, x.data_type)
    return getattr(at.ops, name)(*given)


for _names, _rule in ((_ARITHMETIC, _arithmetic), (_OF_OWN_TYPE, _of_own_type)):
    for _name in _names:
        RULES[_name] = RULES[f"prims.{_name}"] = partial(_rule, _name)


@RULES.add("add sub prims.add prims.sub")
def _add(at: Site, a: Any, b: Any, alpha: Any = 1) -> Any:
    scaled = at.computed(b) if alpha == 1 else at.ops.mul(at.computed(b), at.computed(alpha))
    return (at.ops.add if at.node.name.endswith("add") else at.ops.sub)(at.computed(a), scaled)


@RULES.add("div prims.div floor_divide")
def _div(at: Site, a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    a, b, fd = at.computed(a), at.computed(b), at.ops
    quotient = fd.div(a, b)
    if rounding_mode != "floor" and at.node.name != "floor_divide":
        return fd.trunc(quotient) if rounding_mode else quotient
    rest = fd.fmod(a, b)
    is_over = fd.logical_and(fd.ne(rest, 0), fd.ne(fd.lt(rest, 0), fd.lt(b, 0)))
    excess = at.cast(is_over, quotient.data_type)
    if not at.dtype.is_floating:
        return fd.sub(quotient, excess)
    whole = fd.sub(fd.div(fd.sub(a, rest), b), excess)
    below = fd.floor(whole)
    nearest = fd.where(fd.gt(fd.sub(whole, below), 0.5), fd.add(below, 1), below)
    signed = fd.where(fd.eq(whole, 0), fd.mul(quotient, 0), nearest)
    return fd.where(fd.eq(b, 0), quotient, signed)


@RULES.add("pow prims.pow")
def _pow(at: Site, base: Any, exponent: Any) -> Any:
    are_bools = all(getattr(x, "data_type", None) is DataType.Bool for x in (base, exponent))
    decline_if(are_bools or at.dtype is DataType.Bool)
    if at.dtype.kind is Kind.INTEGER and isinstance(exponent, int) and exponent < 0:
        raise RuntimeError("Integers to negative integer powers are not allowed.")
    roots = {0.5: at.ops.sqrt, -0.5: at.ops.rsqrt, -1: at.ops.reciprocal}
    if at.dtype.is_floating and exponent in roots:
        return roots[exponent](at.computed(base))
    return at.ops.pow(at.computed(base), at.computed(exponent))


@RULES.add("hypot prims.hypot")
def _hypot(at: Site, a: Any, b: Any) -> Any:
    return at.ops.abs(at.ops.complex(at.computed(a), at.computed(b)))


@RULES.add("fmax fmin prims.fmax prims.fmin")
def _extreme_number(at: Site, a: Any, b: Any) -> Any:
    a, b, fd = at.computed(a), at.computed(b), at.ops
    extreme = fd.maximum(a, b) if at.node.name.endswith("max") else fd.minimum(a, b)
    return fd.where(fd.isnan(a), b, fd.where(fd.isnan(b), a, extreme))


@RULES.add("round")
def _round(at: Site, x: TensorView, decimals: int = 0) -> Any:
    decline_if(decimals)
    return at.ops.round(x)


@RULES.add("where prims.where")
def _where(at: Site, condition: TensorView, a: Any, b: Any) -> Any:
    return at.ops.where(
        at.cast(condition, DataType.Bool), at.cast(a, at.dtype), at.cast(b, at.dtype)
    )


@RULES.add("require")
def _require(at: Site, x: TensorView, holds: TensorView, complaint: str) -> Any:
    return at.ops._record(ops.CHECK, [x, holds], x.data_type, CheckAttrs(complaint))


@RULES.add("_assert_async")
def _assert(at: Site, x: TensorView, complaint: str = "") -> Any:
    decline_if(product(x.extents) != 1)
    holds = at.cast(at.reshape(x, ()), DataType.Bool)
    default = "Expected Tensor with single nonzero value, but got zero"
    return _require(at, holds, holds, complaint or default)


@RULES.add("clamp")
def _clamp(at: Site, x: TensorView, low: Any = None, high: Any = None) -> Any:
    bounds = (None if bound is None else at.computed(bound) for bound in (low, high))
    return at.ops.clamp(at.computed(x), *bounds)


@RULES.add("alias detach clone _to_copy prims.convert_element_type prims.device_put prims.clone")
def _same(at: Site, x: TensorView, *rest: Any, **options: Any) -> TensorView:
    return x


@RULES.add("copy")
def _copy(at: Site, target: TensorView, source: Any, non_blocking: bool = False) -> TensorView:
    if not isinstance(source, TensorView):
        return at.full(at.shape, source, at.dtype)
    kept = source.extents[max(source.ndim - target.ndim, 0) :]
    return at.expand(at.reshape(source, kept), at.shape)


RULES["fill"] = _copy


@RULES.add("full full_like new_full scalar_tensor")
def _full(at: Site, *given: Any, **options: Any) -> TensorView:
    return at.full(at.shape, given[-1], at.dtype)


@RULES.add(
    "zero zeros zeros_like new_zeros empty empty_like new_empty empty_strided new_empty_strided "
    "empty_permuted _efficientzerotensor ones ones_like new_ones"
)
def _zeros_or_ones(at: Site, *given: Any, **options: Any) -> TensorView:
    return at.full(at.shape, "ones" in at.node.name, at.dtype)


@RULES.add("arange")
def _arange(at: Site, *given: Any, **options: Any) -> TensorView:
    start, step = given[0] if given[1:] else None, given[2] if given[2:] else None
    wide = DataType.Double if at.dtype.is_floating else DataType.Int
    start, step = (None if x is None else at.cast(x, wide) for x in (start, step))
    return at.ops.iota(at.scalar(at.shape[0]), start, step, wide)


@RULES.add("prims.iota")
def _iota(at: Site, length: Any, *, start: Any, step: Any, **options: Any) -> TensorView:
    return at.ops.iota(length, start, step)


@RULES.add("rng_state")
def _rng_state(at: Site) -> list[Any]:
    seed, offset = at.ops._rng_state()
    return [seed, at.ops.full([], offset, DataType.Int)]


@RULES.add(" ".join(DRAWN_IN_KERNELS))
def _random(at: Site, *given: Any, generator: object = None, **options: Any) -> Any:
    decline_if(generator is not None or at.dtype.is_complex)
    name, sizes = at.node.name, at.sizes(at.shape)
    state: dict[str, Any] = dict(zip(("rng_seed", "rng_offset"), at.seed, strict=False))
    if name == "bernoulli":
        chance = given[-1] if given[1:] or overload_of(at.node.op) == "default" else 0.5
        return at.ops.lt(at.ops.uniform(0, 1, sizes, **state), chance)
    decline_if(not at.dtype.is_floating or at.dtype.is_float8)
    first, second = list(given[1:]) + [0, 1][len(given) - 1 :]
    draw = at.ops.normal if name.startswith(("randn", "normal")) else at.ops.uniform
    return draw(first, second, sizes, dtype=at.dtype, **state)


def _reducible(at: Site, x: TensorView, dim: Any) -> tuple[TensorView, list[int]]:
    """A 0-d tensor gains the axis that torch lets callers name."""
    x = x if x.ndim else at.reshape(x, (1,))
    axes = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return x, [axis % x.ndim for axis in axes]


@RULES.add("sum prod mean amax amin any all prims.sum prims.prod prims.amax prims.amin")
def _reduce(at: Site, x: TensorView, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
    name = at.node.name.removeprefix("prims.").replace("amax", "max").replace("amin", "min")
    decline_if(name in ("max", "min") and x.data_type.is_complex)
    if name in ("any", "all") and dim == []:
        return at.cast(x, DataType.Bool)
    x, axes = _reducible(at, x if name in ("any", "all") else at.computed(x), dim)
    return at.reshape(getattr(at.ops, name)(x, axes), at.shape)


@RULES.add("max min argmax argmin")
def _extreme(at: Site, x: TensorView, dim: Any = None, keepdim: bool = False) -> Any:
    name = at.node.name.removeprefix("arg")
    if isinstance(dim, TensorView):
        return _arithmetic(f"{name}imum", at, x, dim)
    decline_if(name != at.node.name and x.data_type is DataType.Bool)
    found = []
    if name == at.node.name:
        found.append(getattr(at.ops, name)(*_reducible(at, x, dim)))
    if len(found) < len(at.shapes):
        flat = at.reshape(x, (product(x.extents),)) if dim is None or not x.ndim else x
        found.append(getattr(at.ops, f"arg{name}")(flat, dim or 0))
    return [at.reshape(result, at.shape) for result in found]


@RULES.add("var var_mean")
def _variance(at: Site, x: TensorView, dim: Any = None, **options: Any) -> Any:
    decline_if(x.data_type.is_complex)
    correction = 1 if options.get("correction") is None else options["correction"]
    both = at.ops.var_mean(*_reducible(at, at.computed(x), dim), correction)
    return [at.reshape(result, at.shape) for result in both[: len(at.shapes)]]


@RULES.add("cumsum cumprod")
def _scan(at: Site, x: TensorView, dim: int, **options: Any) -> Any:
    return getattr(at.ops, at.node.name)(at.cast(x, at.dtype), dim) if x.ndim else x


@RULES.add("topk")
def _topk(at: Site, x: TensorView, k: Any, dim: int = -1, largest: bool = True, *rest: Any) -> Any:
    decline_if(not x.ndim or x.data_type is DataType.UInt64 or x.data_type.is_complex)
    return at.ops.topk(x, k, dim, largest)


@RULES.add("sort")
def _sort(at: Site, x: TensorView, dim: int = -1, descending: bool = False, **options: Any) -> Any:
    return _topk(at, x, at.ops.size(x, dim) if x.ndim else 1, dim, descending)


def _check_factors(left: TensorView, right: TensorView) -> None:
    dtype = left.data_type
    decline_if(right.data_type is not dtype or dtype.is_float8)
    decline_if(dtype in (DataType.Bool, DataType.UInt64))


@RULES.add("mm")
def _mm(at: Site, left: TensorView, right: TensorView, bias: TensorView | None = None) -> Any:
    """On the rows as they were before torch flattened them, so that each axis keeps its cuts."""
    _check_factors(left, right)
    (count, depth), before = left.extents, unreshaped(left).extents
    leading = (before[:end] for end in range(len(before) - 1, 0, -1))
    rows = at.reshape(left, (*next((x for x in leading if product(x) == count), [count]), depth))
    return at.reshape(at.ops.linear(rows, at.permute(right, [1, 0]), bias), at.shape)


@RULES.add("bmm")
def _bmm(at: Site, left: TensorView, right: TensorView) -> Any:
    _check_factors(left, right)
    whole = [unreshaped(x) for x in (left, right)]
    is_flattened = [x.extents[-2:] for x in whole] == [left.extents[-2:], right.extents[-2:]]
    if is_flattened and whole[0].extents[:-2] == whole[1].extents[:-2]:
        left, right = whole
    return at.reshape(at.ops.matmul(left, right), at.shape)


@RULES.add("_grouped_mm")
def _grouped_mm(at: Site, left: TensorView, right: TensorView, offs: Any = None, *rest: Any) -> Any:
    _check_factors(left, right)
    decline_if(any(option is not None for option in rest[:1]))  # a bias, which torch refuses too
    return at.ops.matmul(left, right) if offs is None else at.ops.grouped_mm(left, right, offs)


@RULES.add("addmm")
def _addmm(at: Site, bias: TensorView, *matrices: TensorView, beta: Any = 1, alpha: Any = 1) -> Any:
    if (alpha, beta, bias.extents) == (1, 1, at.shape[1:]):
        return _mm(at, *matrices, bias)
    result = at.ops.mul(_mm(at, *matrices), at.computed(alpha))
    return result if beta == 0 else at.ops.add(result, at.ops.mul(bias, at.computed(beta)))
