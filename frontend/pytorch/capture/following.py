"""Joins the recording of a function's ops to the tracing of its Python."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardfuse.frontend.pytorch.capture.aliases import Contents
from shardfuse.frontend.pytorch.capture.attention import unannounced
from shardfuse.frontend.pytorch.capture.inputs import Inputs
from shardfuse.frontend.pytorch.capture.readings import Readings
from shardfuse.frontend.pytorch.capture.recording import Recording
from shardfuse.frontend.pytorch.graph.nodes import CaptureError
from shardfuse.frontend.pytorch.state.reach import Unrepeatable
from shardfuse.frontend.pytorch.state.tracing import Tracer, refuse, writes_message
from shardfuse.frontend.pytorch.torch_private import (
    MODULE_CALL,
    disable_current_modes,
    disable_torch_function,
    is_all_true,
    is_functorch_wrapper,
    running_check,
)
from shardfuse.runtime.torch_private import FakeTensor, assert_async

_tensor: Any = Tensor
_outside_dynamo: Callable[[Callable[..., Any]], Callable[..., Any]] = torch.compiler.disable
# What the paths of a parallelized module, and of a compiled method's, begin with.
_ROOT = re.compile(r"^(module|self)(\.|$)")
_ATTRIBUTES = re.compile(r"\w+(\.[\w.\[\]]+)?")
_CALLBACKS = {FunctionType, MethodType}
_DEVICE = torch.ops.prim.device.default
_NEED_REAL_TENSORS: dict[Any, str] = {
    **dict.fromkeys((Tensor.__repr__, Tensor.__format__), "prints a tensor"),
    **dict.fromkeys(
        (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__, Tensor.__reduce_ex__),
        "reads a tensor's memory",
    ),
    **dict.fromkeys(
        (Tensor.backward, torch.autograd.backward, Tensor.retain_grad, _tensor.grad.__get__),
        "uses .grad, where torch.autograd.grad could be captured",
    ),
    _tensor.grad.__set__: "assigns to .grad",
    _tensor.data.__set__: "assigns to .data",
    **dict.fromkeys(
        (Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage, Tensor.is_set_to),
        "reads a tensor's address",
    ),
    Tensor.register_post_accumulate_grad_hook: "adds a hook to a leaf",
}
# Whether these return a view or a copy depends on strides, which a stand-in does not have.
_VIEW_IF_THEY_CAN = (
    *(Tensor.contiguous, Tensor.reshape, Tensor.reshape_as, Tensor.flatten, Tensor.ravel),
    *(torch.reshape, torch.flatten, torch.ravel),
)


def _truth(x: Tensor) -> bool:
    return bool(x if x.dtype is torch.bool else x != 0)


def _asserted(holds: Tensor, complaint: str) -> Tensor:
    """The program makes the check as it runs, so the graph need not break for it."""
    assert_async(holds.all(), complaint)
    return torch.tensor(True)


def _with_numbers(index: Any) -> Any:
    if type(index) is tuple:
        return tuple(map(_with_numbers, index))
    if type(index) is slice:
        return slice(*map(_with_numbers, (index.start, index.stop, index.step)))
    is_number = isinstance(index, FakeTensor) and not index.ndim
    return index.item() if is_number and index.dtype in (torch.int32, torch.int64) else index


# torch's own would fix a number that they read, and each new one would need a capture.
_WITH_SYMBOLS: dict[Any, Callable[..., Any]] = {
    Tensor.__bool__: _truth,
    Tensor.__getitem__: lambda x, index: x[_with_numbers(index)],
    Tensor.__setitem__: lambda x, index, new: x.__setitem__(_with_numbers(index), new),
}


class FollowedRecording(Recording):
    def __init__(self, inputs: Inputs, readings: Readings | None, tracer: Tracer) -> None:
        super().__init__(inputs.lifted, inputs.symbols, readings)
        self._tracer, self._path_of = tracer, inputs.snapshot.path_of
        self._latest_call: tuple[FrameType | None, str] = None, ""

    def module(self) -> str:
        """One that is no attribute of another, such as a decorator's, counts with its caller."""
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame is not self._latest_call[0]:
            if frame.f_code is MODULE_CALL:
                path = self._path_of(frame.f_locals["self"]) or ""
                if _ATTRIBUTES.fullmatch(path):
                    self._latest_call = frame, _ROOT.sub("", path)
                    break
            frame = frame.f_back
        return "" if frame is None else self._latest_call[1]

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if op is _DEVICE and type(args[0]) is FakeTensor:  # two of three calls ask for that
            return args[0].device
        return self._dispatch(op, args, kwargs)

    @_outside_dynamo
    def _dispatch(self, op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        with disable_torch_function():  # in a backward its modes are on, and would see each size
            if not self._tracer.is_following:
                return self.dispatch(op, args, kwargs)
            return _unfollowed(self._tracer, self.dispatch, op, args, kwargs)

    def fake(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._contents:
            return tensor
        made: Tensor = self._tracer.unfollowed(super().fake, tensor)
        return made


class StandIns(TorchFunctionMode):
    """Hands torch a stand-in for each real tensor that the function finds by itself.

    That happens above autograd, which must see neither a real tensor's history nor its hooks.
    """

    def __init__(self, recording: FollowedRecording, tracer: Tracer) -> None:
        super().__init__()
        self._recording, self._tracer = recording, tracer
        # The memory that the function would not have shared, had it not been contiguous.
        self.taken_as_contiguous: set[Contents] = set()

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if not self._tracer.is_following:
            return function(*args, **kwargs or {})
        if (readings := self._recording.readings) and function is Tensor.tolist:
            return _unfollowed(self._tracer, readings.nested, self._recording.fake(args[0]))
        if function in (Tensor.__repr__, Tensor.__format__) and writes_message(sys._getframe()):
            return "?"
        if function is is_all_true and (complaint := running_check()):
            return _unfollowed(self._tracer, _asserted, self._recording.fake(args[0]), complaint)
        if cause := _NEED_REAL_TENSORS.get(function):
            refuse(cause, sys._getframe())
        arguments, named = _unfollowed(self._tracer, self._replaced, (args, kwargs or {}))
        if function is torch.autograd.grad:  # hooks and Functions run inside it
            with self:
                return unannounced(function)(*arguments, **named)
        if not _CALLBACKS.isdisjoint(map(type, (*arguments, *named.values()))):
            return function(*arguments, **named)
        result = _unfollowed(
            self._tracer, _WITH_SYMBOLS.get(function, function), *arguments, **named
        )
        if function in _VIEW_IF_THEY_CAN and args and isinstance(arguments[0], FakeTensor):
            self.taken_as_contiguous.add(self._recording.contents(arguments[0]).root)
        # An update in place returns its very operand.
        return args[0] if args and result is arguments[0] else result

    def _replaced(self, given: Any) -> Any:
        if (kind := type(given)) in (list, tuple):
            return kind([x if type(x) is int else self._replaced(x) for x in given])
        if kind is dict:
            return {key: self._replaced(value) for key, value in given.items()}
        is_real = isinstance(given, Tensor) and not is_functorch_wrapper(given)
        return self._recording.fake(given) if is_real else given


@contextmanager
def for_real() -> Iterator[None]:
    with disable_current_modes(), disable_torch_function():
        yield


def _unfollowed(tracer: Tracer, function: Any, /, *arguments: Any, **named: Any) -> Any:
    try:
        return tracer.unfollowed(function, *arguments, **named)
    except CaptureError as error:
        raise Unrepeatable(str(error)) from None
