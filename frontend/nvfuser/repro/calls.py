"""The calls that a user made to define a Fusion, kept so that they can be written out again."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from inspect import BoundArguments, Parameter
from numbers import Integral
from typing import Any

from shardfuse.frontend.nvfuser.repro.transforms import Loops
from shardfuse.ir.graph.tensor_view import TensorView, tensors
from shardfuse.ir.graph.values import Val
from shardfuse.ir.mesh import DeviceMesh


@dataclass(frozen=True)
class RecordedCall:
    """`result = fd.<method>(*arguments, **named)`."""

    method: str
    arguments: Sequence[object]
    named: Mapping[str, object]
    result: object
    # Those that the operands had been given by then, as a result may inherit one.
    meshes: Mapping[TensorView, DeviceMesh]

    @staticmethod
    def of(method: str, result: object, /, *arguments: object, **named: object) -> RecordedCall:
        operands = tensors(values_in([*arguments, *named.values()]))
        meshes = {x: x.mesh for x in operands if x.mesh and not x.mesh_is_inherited}
        return RecordedCall(method, arguments, named, snapshot(result), meshes)

    @staticmethod
    def of_op(name: str, result: object, bound: BoundArguments) -> RecordedCall:
        """In nvFuser's spelling: operands by position, the rest by name, and no defaults."""
        parameters = bound.signature.parameters
        arguments, named = list(bound.args), bound.kwargs
        for parameter in reversed(list(parameters.values())[: len(arguments)]):
            if parameter.kind is not Parameter.POSITIONAL_OR_KEYWORD or _is_operand(arguments[-1]):
                break
            named = {parameter.name: arguments.pop(), **named}
        if "dims" in parameters and arguments and isinstance(arguments[0], TensorView):
            named = _with_plain_dims(named, arguments[0].ndim)
        given = {key: x for key, x in named.items() if not _is_default(x, parameters.get(key))}
        return RecordedCall.of(f"ops.{name}", result, *arguments, **given)


@dataclass(frozen=True)
class Rfactor:
    """`producer = tensor.rfactor(...)`: the one transform that changes the ops."""

    tensor: TensorView
    loops: Loops  # the tensor's, before
    producer: TensorView
    producer_loops: Loops
    # Among those loops, the places of the ones that the producer reduces.
    axes: Sequence[int]


def snapshot(argument: Any) -> Any:
    """A copy that later changes to the caller's list do not reach. It reads an iterator out."""
    if isinstance(argument, Sequence | Iterator) and not isinstance(argument, str | bytes):
        return list(map(snapshot, argument))
    return argument


def values_in(argument: object) -> list[Val]:
    if isinstance(argument, list):
        return [value for item in argument for value in values_in(item)]
    return [argument] if isinstance(argument, Val) else []


def _is_operand(argument: object) -> bool:
    if isinstance(argument, Val):
        return argument.is_symbolic()
    return bool(tensors(values_in(argument)))


def _is_default(argument: object, parameter: Parameter | None) -> bool:
    default = Parameter.empty if parameter is None else parameter.default
    return type(argument) is type(default) and argument == default


def _with_plain_dims(named: Mapping[str, Any], ndim: int) -> dict[str, Any]:
    """Turns `dim` and `dims` into one list of axes, counted from the first."""
    plain = {}
    for key, argument in named.items():
        if key in ("dim", "dims") and isinstance(argument, list | Integral):
            axes = map(operator.index, argument if isinstance(argument, list) else [argument])
            plain["dims"] = [axis + ndim if axis < 0 else axis for axis in axes]
        else:
            plain.setdefault(key, argument)
    return dict(sorted(plain.items(), key=lambda item: item[0] != "dims"))
