"""What runs each step of a host program, at one call's sizes."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from shardfuse.dump import Dumper
from shardfuse.ir.extent import Shape, Sizes, evaluate, evaluate_all
from shardfuse.ir.graph.tensor_view import TensorView, results
from shardfuse.ir.graph.values import Expr
from shardfuse.ir.ops import ROUTED_SORT, SEED
from shardfuse.ir.ops.attrs import RowCountAttrs, SeedAttrs
from shardfuse.launch.control.flight_recorder import FlightRecorder, WatchedTransport
from shardfuse.launch.transport import Transport
from shardfuse.multidevice.decomposition.experts import row_counts
from shardfuse.multidevice.host.call_seed import CallSeed
from shardfuse.multidevice.host.exchange import Exchange
from shardfuse.multidevice.host.failures import Failures
from shardfuse.multidevice.host.host_ir import (
    Post,
)
from shardfuse.multidevice.host.routed_exchange import RoutedExchange, RoutedSort
from shardfuse.multidevice.resharding.communication import Communication
from shardfuse.runtime.cuda.uploads import uploaded
from shardfuse.runtime.kernels.kernel import Backend, Strided
from shardfuse.runtime.library.calls import LIBRARY
from shardfuse.runtime.library.grouped_products import group_ends
from shardfuse.runtime.scheduling.steps import Launch, LibraryCall, View
from shardfuse.runtime.seeds import derived, seed_tensor
from shardfuse.runtime.torch_types import TORCH_DTYPES

# Wraps what runs a step, to measure it.
Wrap = Callable[[Launch | LibraryCall | Post, Callable[..., Any], Sizes], Callable[..., Any]]


@dataclass(frozen=True)
class Binding:
    sizes: Sizes
    backend: Backend
    transport: Callable[[bool], Transport]  # given whether it must be a private one
    recorder: FlightRecorder
    dump: Dumper
    seed: CallSeed | None  # renewed before each call
    # A user may destroy a borrowed backend, which would wait for a graph that captured it.
    is_graphed: bool = False
    wrap: Wrap = lambda step, function, sizes: function

    def shape(self, tensor: TensorView) -> tuple[int, ...]:
        return evaluate_all(tensor.extents, self.sizes)

    def differs_only_in_sizes(self, other: Binding) -> bool:
        def fixed(at: Binding) -> tuple[object, ...]:
            return at.backend, at.recorder, at.wrap, at.seed, at.is_graphed

        return not self.dump.names and not other.dump.names and fixed(self) == fixed(other)


def uploader(at: Binding) -> Callable[[torch.Tensor], torch.Tensor]:
    return partial(uploaded, device=at.backend.device)


def allocator(tensor: TensorView, strides: Shape | None, at: Binding) -> Callable[[], torch.Tensor]:
    shape = at.shape(tensor)
    empty = at.backend.allocator(shape, TORCH_DTYPES[tensor.data_type])
    if strides is None:
        return empty
    steps = evaluate_all(strides, at.sizes)
    return lambda: empty().as_strided(shape, steps)


def zeros(tensor: TensorView, at: Binding) -> Callable[[], torch.Tensor]:
    """For another mesh's result. It has the shape of a shard, and takes no memory."""
    shape, zero = at.shape(tensor), at.backend.allocator((), TORCH_DTYPES[tensor.data_type])
    return lambda: zero().zero_().expand(shape)


def counter(expr: Expr, at: Binding) -> Callable[[torch.Tensor], Sizes]:
    counting = expr.attrs_as(RowCountAttrs).resized(lambda size: evaluate(size, at.sizes))
    rows = evaluate(counting.rows, {})
    return lambda offsets: row_counts(counting, group_ends(offsets, rows), {})


def viewer(view: View, at: Binding) -> Callable[[torch.Tensor], torch.Tensor]:
    shape, offset = at.shape(view.tensor), evaluate(view.placement.offset, at.sizes)
    if 0 in shape:
        return lambda buffer: buffer.new_empty(shape)
    strides = evaluate_all(view.placement.strides, at.sizes)
    return lambda buffer: buffer.as_strided(shape, strides, buffer.storage_offset() + offset)


def library_call(step: LibraryCall, at: Binding) -> Callable[..., Sequence[torch.Tensor]]:
    if step.expr.op is SEED:
        seed, number = at.seed, step.expr.attrs_as(SeedAttrs).number
        assert seed is not None
        if number:
            return lambda: [seed_tensor(derived(seed.number, number), at.backend.device)]
        return lambda: [seed.tensor.clone()]
    function = LIBRARY[step.expr.op]
    attrs = step.expr.attrs.resized(lambda size: evaluate(size, at.sizes))
    given, made = ([strided(view, at) for view in side] for side in (step.inputs, step.outputs))
    if routine := at.backend.routine(step.expr.op, attrs, given, made):
        return routine

    def call(*inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        return list(map(_as_planned, function(inputs, attrs, len(made)), made))

    return call


def strided(view: View, at: Binding) -> Strided:
    strides = evaluate_all(view.placement.strides, at.sizes)
    return Strided(at.shape(view.tensor), strides, TORCH_DTYPES[view.tensor.data_type])


def filled(planned: Strided, at: Binding) -> torch.Tensor:
    shape, strides, dtype = planned
    return torch.empty_strided(shape, strides, dtype=dtype, device=at.backend.device).zero_()


def _as_planned(tensor: torch.Tensor, planned: Strided) -> torch.Tensor:
    """A library chooses its result's order and precision, and later kernels count on the plan's."""
    shape, strides, dtype = planned
    is_in_order = (actual := tensor.stride()) == strides or all(
        n == 1 or a == b for n, a, b in zip(shape, actual, strides, strict=True)
    )
    if is_in_order and tensor.dtype is dtype:
        return tensor
    return tensor.new_empty_strided(shape, strides, dtype=dtype).copy_(tensor)


def _waiting_in(communication: Communication) -> str:
    team = reprlib.repr(list(communication.team))
    return f"in {communication.kind} with ranks {team}, for {communication.cause}"


def poster(step: Post, at: Binding, failures: Failures | None) -> Callable[..., object]:
    communication, transport = step.communication, at.transport(at.is_graphed)
    watched = WatchedTransport(transport, at.recorder, partial(_waiting_in, communication))
    result = results(communication.expr)[0]
    exchange: Exchange | RoutedExchange | RoutedSort
    if communication.is_routed:
        routed = RoutedSort if communication.expr.op is ROUTED_SORT else RoutedExchange
        exchange = routed(communication, at.sizes, watched, step.is_overlapped, failures)
        traffic = ""
    else:
        transfer = communication.transfer(at.sizes, step.is_overlapped)
        shapes, dtype = step.local_shapes(at.sizes), TORCH_DTYPES[result.data_type]
        exchange = Exchange(transfer, shapes, dtype, at.backend, watched, step.may_overwrite)
        sent, received = (sum(x.slots) * dtype.itemsize for x in (transfer.sent, transfer.received))
        traffic = f", {sent} bytes in, {received} bytes out"
    if "communication" not in at.dump.names:
        return exchange.post
    line = f"{step}\n  backend={transport.name}{traffic}\n  {communication.cause}"

    def post_and_dump(*given: Any) -> object:
        at.dump("communication", lambda: line)
        return exchange.post(*given)

    return post_and_dump
