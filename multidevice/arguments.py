"""Checks a call's arguments against a Fusion, and reads sizes and strides from them."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Complex, Integral, Real

import torch

from shardfuse.errors import InputError
from shardfuse.ir import ops
from shardfuse.ir.digits import ways
from shardfuse.ir.extent import (
    Extent,
    Shape,
    Sizes,
    evaluate,
    evaluate_all,
    substitute,
    symbol,
    symbols_of,
)
from shardfuse.ir.fusion import Fusion
from shardfuse.ir.layout import Layout, layout_of
from shardfuse.ir.mesh import DeviceMesh
from shardfuse.ir.tensor_view import TensorView, tensors
from shardfuse.ir.values import Val
from shardfuse.runtime.prepare import PROCESSORS
from shardfuse.runtime.torch_types import TORCH_DTYPES

# Global sizes that the caller knows, by symbol. Shards alone show only even ones.
KnownSizes = tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class Arguments:
    sizes: dict[str, int]  # the same on every rank
    strides: tuple[Shape | None, ...]  # for each tensor; None where it is row-major
    stride_values: dict[str, int]
    device: torch.device | None
    facts: tuple[str, ...]  # what every rank must find too, in words

    def local_sizes(self, processors: int) -> dict[str, int]:
        """A value for every symbol of a host program."""
        return self.sizes | self.stride_values | {str(PROCESSORS): processors}


def size_symbols(fusion: Fusion) -> frozenset[str]:
    """The symbols that a Fusion's shapes depend on. A scalar input's is its name."""
    extents = [extent for tensor in fusion.tensors() for extent in tensor.extents]
    extents += [extent for expr in fusion.exprs() for extent in expr.attrs.extents]
    extents += [side for demand in fusion.requirements for side in (demand.left, demand.right)]
    return frozenset().union(*map(symbols_of, extents))


def read_arguments(
    fusion: Fusion,
    given: Sequence[object],
    rank: int,
    wanted: frozenset[str],
    known: KnownSizes = (),
) -> Arguments:
    """`wanted` is the Fusion's `size_symbols`."""
    inputs = fusion.inputs()
    if len(given) != len(inputs):
        raise InputError(
            f"the fusion has {len(inputs)} inputs, but {len(given)} were given; pass one for each "
            f"of {', '.join(value.name for value in inputs)}, in that order"
        )
    sizes = dict(known)
    stride_values: dict[str, int] = {}
    strides, facts, shaped = [], [], []
    devices: dict[torch.device, str] = {}
    for position, (value, argument) in enumerate(zip(inputs, given, strict=True)):
        subject = f"input {position} ({value.name})"
        if isinstance(value, TensorView):
            tensor = _checked_tensor(value, argument, subject)
            _bind_sizes(value, tensor.shape, sizes)
            shaped.append((value, tensor, subject))
            if any(use.op is ops.ASSIGN and use.inputs[1] is value for use in value.consumers):
                _check_writable(tensor, given, subject)
            strides.append(_stride_formulas(value.name, tensor, stride_values))
            if not (value.is_host_scalar and tensor.is_cpu):
                devices.setdefault(tensor.device, subject)
        else:
            number = _checked_number(value, argument, subject)
            if value.name in wanted:
                sizes[value.name] = int(number.real)
                facts.append(f"{subject} is {number}")
    for position, value in enumerate(inputs):
        if sizes.get(value.name, 0) < 0:
            sizes[value.name] = _inferred_size(fusion, value.name, sizes, position)
    for value, tensor, subject in shaped:
        shape = _checked_shape(value, tensor.shape, rank, sizes, subject)
        facts.append(f"{subject} is {tensor.dtype} of global shape {list(shape)}")
    for requirement, subject in fusion.requirements.items():
        if not requirement.holds(sizes):
            raise InputError(f"{requirement.complaint(sizes, subject)}; check the inputs' shapes")
    if len(devices) > 1:
        places = " and ".join(f"{subject} is on {device}" for device, subject in devices.items())
        raise InputError(f"{places}; move all inputs to one device")
    return Arguments(sizes, tuple(strides), stride_values, next(iter(devices), None), tuple(facts))


def typical_arguments(fusion: Fusion) -> Arguments:
    """For showing a plan with no inputs: row-major, with a size that many meshes divide."""
    strides = (None,) * len(tensors(fusion.inputs()))
    return Arguments(dict.fromkeys(size_symbols(fusion), 960), strides, {}, None, ())


def _checked_tensor(value: TensorView, argument: object, subject: str) -> torch.Tensor:
    if not isinstance(argument, torch.Tensor):
        raise InputError(
            f"{subject} is a tensor, but got {type(argument).__name__}; pass a torch.Tensor"
        )
    wraps = type(argument).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_lazy = argument.is_neg() or argument.is_conj()
    if wraps or argument.layout is not torch.strided or argument.is_nested or is_lazy:
        raise InputError(
            f"{subject} does not hold its values plainly in memory; pass an ordinary dense tensor "
            "(from to_local(), to_dense(), resolve_neg() or resolve_conj())"
        )
    if argument.dtype is not (dtype := TORCH_DTYPES[value.data_type]):
        raise InputError(
            f"{subject} is defined as {value.data_type}, but got {argument.dtype}; "
            f"convert it with .to({dtype}), or change the definition"
        )
    if argument.ndim != value.ndim:
        raise InputError(
            f"{subject} is defined with {value.ndim} dimensions, but got {argument.ndim} "
            f"(shape {list(argument.shape)}); reshape it, or change the definition"
        )
    return argument


def _checked_number(value: Val, argument: object, subject: str) -> complex:
    if value.data_type.is_complex and isinstance(argument, Complex):
        return complex(argument)
    if value.data_type.is_floating and isinstance(argument, Real):
        return float(argument)
    if isinstance(argument, Integral) and -(2**63) <= int(argument) < 2**63:
        return int(argument)
    raise InputError(
        f"{subject} is a {value.data_type} scalar, but got {reprlib.repr(argument)}; "
        f"pass a Python {'number' if value.data_type.is_inexact else 'int of up to 64 bits'}"
    )


def _inferred_size(fusion: Fusion, name: str, sizes: Sizes, position: int) -> int:
    """What a -1 stands for, as in a reshape: the size that an equality leaves."""
    unknown = {other for other, size in sizes.items() if size < 0 and other != name}
    known = {other: size for other, size in sizes.items() if size >= 0}
    for requirement in fusion.requirements if sizes[name] == -1 else ():
        zero = requirement.left - requirement.right
        if requirement.equal and name in symbols_of(zero) and unknown.isdisjoint(symbols_of(zero)):
            at_zero, at_one = (evaluate(zero, {**known, name: size}) for size in (0, 1))
            if at_zero != at_one:
                return max(at_zero // (at_zero - at_one), 0)
    raise InputError(
        f"input {position} ({name}) is used as a size, but is {sizes[name]}; pass 0 or more, or -1 "
        "for the one size of a reshape that the others settle"
    )


def _check_writable(tensor: torch.Tensor, given: Sequence[object], subject: str) -> None:
    repeats = any(
        stride == 0 and n > 1 for n, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    if tensor.numel() and (repeats or sum(other is tensor for other in given) > 1):
        raise InputError(
            f"{subject} is updated in place, but is expanded or passed twice; pass a clone of it"
        )


def _bind_sizes(value: TensorView, local: Sequence[int], sizes: dict[str, int]) -> None:
    """A dynamic axis is taken to be sharded evenly; the ranks compare what they make of it."""
    axes = layout_of(value).axes if value.mesh else [()] * value.ndim
    for extent, digits, size in zip(value.extents, axes, local, strict=True):
        # In a saved plan, an extent may be a formula; one that only restates its symbol binds it.
        if len(names := symbols_of(extent)) == 1:
            guess = dict.fromkeys(names, size * ways(digits))
            if str(extent) in names or (size and evaluate(extent, guess) in guess.values()):
                sizes.update(guess | {name: sizes[name] for name in names if name in sizes})


def _checked_shape(
    value: TensorView, local: Sequence[int], rank: int, sizes: dict[str, int], subject: str
) -> tuple[int, ...]:
    layout = layout_of(value) if value.mesh else Layout.replicated(DeviceMesh([rank]), value.ndim)
    for name in frozenset().union(*map(symbols_of, value.extents)):
        sizes.setdefault(name, 0)
    shape = evaluate_all(value.extents, sizes)
    if tuple(local) == (expected := evaluate_all(layout.local_shape(value.extents, rank), sizes)):
        return shape
    if not any(layout.axes):
        raise InputError(
            f"{subject} must have the shape {list(expected)}, but has {list(local)}; "
            "pass that shape, or define the sizes that vary as -1"
        )
    shown = layout.mesh.ranks[:16]
    shards = (list(evaluate_all(layout.local_shape(value.extents, r), sizes)) for r in shown)
    raise InputError(
        f"{subject} is {list(shape)} sharded as {layout}, so rank {rank} must pass its shard of "
        f"shape {list(expected)}, but passed {list(local)}. Ranks {list(shown)} hold "
        f"{', '.join(map(str, shards))}; cut the whole tensor with shard_tensor(tensor, tv)"
    )


def _stride_formulas(name: str, tensor: torch.Tensor, values: dict[str, int]) -> Shape | None:
    """Strides as far as they matter to a kernel: 0, 1, a dense step past another axis, or any.

    A dense step is written over a symbol for that other axis' size; see `with_sizes`.
    """
    if tensor.is_contiguous():
        return None
    formulas: list[Extent] = [0] * tensor.ndim
    dense: dict[int, Extent] = {0: 0, 1: 1}
    for axis in sorted(
        range(tensor.ndim), key=lambda axis: (tensor.stride(axis), tensor.size(axis))
    ):
        stride = tensor.stride(axis)
        if stride not in dense:
            values[f"{name}_stride{axis}"] = stride
        formulas[axis] = dense.get(stride, symbol(f"{name}_stride{axis}"))
        if stride:
            dense[stride * tensor.size(axis)] = formulas[axis] * symbol(f"size{axis}")
    return tuple(formulas)


def with_sizes(strides: Shape, shape: Shape) -> Shape:
    sizes = {f"size{axis}": size for axis, size in enumerate(shape)}
    return tuple(substitute(stride, sizes) for stride in strides)
