"""Checks a call's arguments against a Fusion, and reads sizes and strides from them."""

import copy
import itertools
import reprlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from numbers import Complex, Integral, Real
from typing import Any

import torch

from shardfuse.errors import InputError
from shardfuse.ir import ops
from shardfuse.ir.extent import (
    Extent,
    Shape,
    Sizes,
    Symbolic,
    evaluate,
    evaluate_all,
    symbol,
    symbols_of,
)
from shardfuse.ir.graph.computed_sizes import compute
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import Layout, layout_of
from shardfuse.ir.graph.tensor_view import TensorView, tensors
from shardfuse.ir.graph.values import Val, scalar_ancestry
from shardfuse.ir.mesh import DeviceMesh
from shardfuse.ir.tiling import ways
from shardfuse.runtime.guards import Memo
from shardfuse.runtime.torch_private import FakeTensor, is_zerotensor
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


def size_symbols(fusion: Fusion) -> frozenset[str]:
    """The symbols that a Fusion's shapes depend on. A scalar input's is its name."""
    extents = [extent for tensor in fusion.tensors() for extent in tensor.extents]
    extents += [extent for expr in fusion.exprs() for extent in expr.attrs.extents]
    extents += [side for demand in fusion.requirements for side in (demand.left, demand.right)]
    operands = (scalar.value for scalar in scalar_ancestry(fusion.computed_sizes))
    extents += [value for value in operands if isinstance(value, Symbolic)]
    return frozenset().union(*map(symbols_of, set(extents)))


class _TensorInput:
    """All that a call's check of one tensor needs and no call changes."""

    def __init__(self, value: TensorView, position: int, rank: int, is_fetched: bool) -> None:
        self.value, self.position, self.rank, self.is_fetched = value, position, rank, is_fetched
        self.subject = f"input {position} ({value.name})"
        whole = Layout.replicated(DeviceMesh([rank]), value.ndim)
        self.layout = layout_of(value) if value.mesh else whole
        self.local_extents = self.layout.local_shape(value.extents, rank)
        self.symbols = frozenset().union(*map(symbols_of, value.extents))
        self.is_updated = _is_updated(value) and rank in self.layout.mesh

    def bind_sizes(self, local: Sequence[int], sizes: dict[str, int]) -> None:
        """A dynamic axis is taken to be sharded evenly; the ranks compare what they make of it."""
        if self.symbols.issubset(sizes):
            return
        for extent, levels, size in zip(self.value.extents, self.layout.axes, local, strict=True):
            # In a saved plan, an extent may be a formula; one that restates its symbol binds it.
            if len(names := symbols_of(extent)) == 1:
                guess = dict.fromkeys(names, size * ways(levels))
                if str(extent) in names or (size and evaluate(extent, guess) in guess.values()):
                    sizes.update(guess | {name: sizes[name] for name in names if name in sizes})

    def checked_fact(self, local: Sequence[int], sizes: dict[str, int]) -> str:
        for name in self.symbols:
            sizes.setdefault(name, 0)
        layout, extents = self.layout, self.value.extents
        if local == (expected := evaluate_all(self.local_extents, sizes)):
            dtype, shape = TORCH_DTYPES[self.value.data_type], evaluate_all(extents, sizes)
            return f"{self.subject} is {dtype} of global shape {list(shape)}"
        if not any(layout.axes):
            raise InputError(
                f"{self.subject} must have the shape {list(expected)}, but has {list(local)}; "
                "pass that shape, or define the sizes that vary as -1"
            )
        shown = layout.mesh.ranks[:16]
        shards = (list(evaluate_all(layout.local_shape(extents, rank), sizes)) for rank in shown)
        raise InputError(
            f"{self.subject} is {list(evaluate_all(extents, sizes))} sharded as {layout}, so rank "
            f"{self.rank} must pass its shard of shape {list(expected)}, but passed {list(local)}. "
            f"Ranks {list(shown)} hold {', '.join(map(str, shards))}; cut the whole tensor with "
            "shard_tensor(tensor, tv)"
        )


@dataclass
class _Read:
    """What some of the tensors show."""

    strides: dict[int, Shape | None] = field(default_factory=dict)  # by position
    stride_values: dict[str, int] = field(default_factory=dict)
    devices: dict[torch.device, str] = field(default_factory=dict)
    facts: list[str] = field(default_factory=list)

    def add(self, wanted: _TensorInput, argument: object) -> torch.Tensor:
        value = wanted.value
        tensor = _checked_tensor(value, argument, wanted.subject)
        self.strides[wanted.position] = _stride_formulas(value.name, tensor, self.stride_values)
        if not (wanted.is_fetched or (value.is_host_scalar and tensor.is_cpu)):
            self.devices.setdefault(tensor.device, wanted.subject)
        return tensor


def is_static_input(value: Val) -> bool:
    """Whether an input has one shape, and is only read."""
    is_fixed = isinstance(value, TensorView) and all(isinstance(n, int) for n in value.extents)
    return is_fixed and not _is_updated(value)


def _is_updated(value: Val) -> bool:
    return any(use.op is ops.ASSIGN and use.inputs[1] is value for use in value.consumers)


class ArgumentReader:
    def __init__(self, fusion: Fusion, rank: int, fetched: Collection[int]) -> None:
        self._fusion = fusion
        self._inputs = fusion.inputs()
        self._wanted = size_symbols(fusion)
        inputs = list(enumerate(self._inputs))
        self._scalars = [(n, value) for n, value in inputs if not isinstance(value, TensorView)]
        self._tensors = [
            _TensorInput(x, n, rank, n in fetched) for n, x in inputs if isinstance(x, TensorView)
        ]
        self._static = [wanted for wanted in self._tensors if is_static_input(wanted.value)]
        self._varying = [wanted for wanted in self._tensors if not is_static_input(wanted.value)]
        self._read_static = Memo(self._static_ones)

    def read(self, given: Sequence[object], known: KnownSizes = ()) -> Arguments:
        if len(given) != len(self._inputs):
            raise InputError(
                f"the fusion has {len(self._inputs)} inputs, but {len(given)} were given; pass one "
                f"for each of {', '.join(value.name for value in self._inputs)}, in that order"
            )
        static = self._read_static([given[wanted.position] for wanted in self._static])
        found, sizes, shapes = _Read(*map(copy.copy, vars(static).values())), dict(known), []
        for wanted in self._varying:
            tensor = found.add(wanted, given[wanted.position])
            shapes.append(tensor.shape)
            wanted.bind_sizes(shapes[-1], sizes)
            if wanted.is_updated:
                _check_writable(tensor, given, wanted.subject)
        numbers = {}
        for position, value in self._scalars:
            subject = f"input {position} ({value.name})"
            numbers[value.name] = number = _checked_number(value, given[position], subject)
            if value.name in self._wanted:
                sizes[value.name] = int(number.real)
                found.facts.append(f"{subject} is {number}")
        sizes |= (computed := compute(self._fusion.computed_sizes, sizes, numbers))
        found.facts += (f"the size {name} is {size}" for name, size in computed.items())
        for position, value in self._scalars:
            if sizes.get(value.name, 0) < 0:
                sizes[value.name] = _inferred_size(self._fusion, value.name, sizes, position)
        for wanted, shape in zip(self._varying, shapes, strict=True):
            found.facts.append(wanted.checked_fact(shape, sizes))
        for requirement, subject in self._fusion.requirements.items():
            if not requirement.holds(sizes):
                complaint = requirement.complaint(sizes, subject)
                raise InputError(f"{complaint}; check the inputs' shapes")
        if len(found.devices) > 1:
            places = " and ".join(f"{name} is on {where}" for where, name in found.devices.items())
            raise InputError(f"{places}; move all inputs to one device")
        strides = tuple(map(found.strides.__getitem__, sorted(found.strides)))
        device = next(iter(found.devices), None)
        return Arguments(sizes, strides, found.stride_values, device, tuple(found.facts))

    def _static_ones(self, given: Sequence[object]) -> _Read:
        found = _Read()
        for wanted, argument in zip(self._static, given, strict=True):
            found.facts.append(wanted.checked_fact(found.add(wanted, argument).shape, {}))
        return found


def typical_arguments(fusion: Fusion) -> Arguments:
    """For showing a plan with no inputs: row-major, with a size that many meshes divide."""
    strides = (None,) * len(tensors(fusion.inputs()))
    return Arguments(dict.fromkeys(size_symbols(fusion), 960), strides, {}, None, ())


def refuse_fakes(given: Sequence[object]) -> None:
    if FakeTensor in map(type, given):
        raise InputError("fake tensors hold no values to run on; pass real ones, or call explain")


def _checked_tensor(value: TensorView, argument: object, subject: str) -> torch.Tensor:
    if not isinstance(argument, torch.Tensor):
        raise InputError(
            f"{subject} is a tensor, but got {type(argument).__name__}; pass a torch.Tensor"
        )
    wraps = type(argument).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    wraps = wraps and not isinstance(argument, FakeTensor)  # it will do for a plan
    is_lazy = argument.is_neg() or argument.is_conj() or is_zerotensor(argument)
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
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    repeats = any(stride == 0 and size > 1 for size, stride in axes)
    if tensor.numel() and (repeats or sum(other is tensor for other in given) > 1):
        raise InputError(
            f"{subject} is updated in place, but is expanded or passed twice; pass a clone of it"
        )


def _stride_formulas(name: str, tensor: torch.Tensor, values: dict[str, int]) -> Shape | None:
    """Strides as far as they matter to a kernel: 0, 1, a dense step past another axis, or any.

    A dense step is written over a symbol for that other axis' size, which `project` fills in.
    """
    if tensor.is_contiguous():
        return None
    formulas: list[Extent] = [0] * tensor.ndim
    dense: dict[int, Extent] = {0: 0, 1: 1}
    for stride, size, axis in sorted(zip(tensor.stride(), tensor.shape, itertools.count())):
        if stride not in dense:
            values[f"{name}_stride{axis}"] = stride
        formulas[axis] = dense.get(stride, symbol(f"{name}_stride{axis}"))
        if stride:
            dense[stride * size] = formulas[axis] * symbol(f"size{axis}")
    return tuple(formulas)


def apart_from_updated(given: list[Any], updated: Sequence[int]) -> list[Any]:
    """An input that shares memory with an updated one is copied, so that it is read as it was."""
    targets = [x for n, x in enumerate(given) if n in updated and isinstance(x, torch.Tensor)]
    if not targets:
        return given
    written, ids = {x.untyped_storage().data_ptr() for x in targets} - {0}, set(map(id, targets))

    def is_shared(x: Any) -> bool:
        is_dense = type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout is torch.strided
        return is_dense and id(x) not in ids and x.untyped_storage().data_ptr() in written

    return [x.clone() if is_shared(x) else x for x in given]
