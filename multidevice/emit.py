"""Prints a host program as a plain Python function, so that a warm call only launches.

All that depends on sizes is a global of that function, worked out once for each set of sizes.
"""

from __future__ import annotations

import reprlib
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from shardfuse.codegen.nest import Pointer
from shardfuse.dump import Dumper
from shardfuse.ir.extent import Shape, Sizes, evaluate, evaluate_all, product
from shardfuse.ir.ops import SEED
from shardfuse.ir.tensor_view import TensorView, results
from shardfuse.ir.values import Expr, Val
from shardfuse.launch.ledger import Ledger, WatchedTransport
from shardfuse.launch.transport import Kind, Transport
from shardfuse.multidevice.communication import Communication
from shardfuse.multidevice.exchange import Exchange
from shardfuse.multidevice.experts import loads
from shardfuse.multidevice.host_ir import CountLoads, Free, HostProgram, Post, Step, Wait
from shardfuse.multidevice.routed_exchange import RoutedExchange
from shardfuse.runtime.grouped_products import group_ends
from shardfuse.runtime.kernel import Backend, Run, Strided
from shardfuse.runtime.library import LIBRARY
from shardfuse.runtime.steps import Alloc, Call, Launch, View
from shardfuse.runtime.torch_types import TORCH_DTYPES

# Wraps what runs a step, to measure it.
Wrap = Callable[[Launch | Call | Post, Callable[..., Any]], Callable[..., Any]]


@dataclass(frozen=True)
class Binding:
    sizes: Sizes
    backend: Backend
    transport: Callable[[], Transport]
    ledger: Ledger
    dump: Dumper
    # Filled before each call. A CUDA graph follows a tensor's contents, as it would not a number.
    seed: torch.Tensor | None
    wrap: Wrap = lambda step, function: function

    def shape(self, tensor: TensorView) -> tuple[int, ...]:
        return evaluate_all(tensor.extents, self.sizes)

    def differs_only_in_sizes(self, other: Binding) -> bool:
        is_quiet = not self.dump.names and not other.dump.names
        is_alike = (self.backend, self.ledger, self.wrap) == (
            other.backend,
            other.ledger,
            other.wrap,
        )
        return is_quiet and is_alike and self.seed is other.seed


class _WatchedSizes(dict[str, int]):
    """Notes the symbols that are looked up."""

    read: set[str]

    def __getitem__(self, name: str) -> int:
        self.read.add(name)
        return super().__getitem__(name)


@dataclass(frozen=True)
class _Globals:
    binding: Binding
    values: dict[str, Any]
    reads: dict[str, set[str]]  # the symbols that each was made from


class EmittedProgram:
    """The source holds only names that shardfuse made, never a user's text."""

    def __init__(self, program: HostProgram) -> None:
        self.program = program
        self._globals: dict[str, Callable[[Binding], object]] = {}
        self._latest: _Globals | None = None
        made = (view for step in program.steps if isinstance(step, Call) for view in step.outputs)
        self._row_major = {
            *(s.buffer.name for s in program.steps if isinstance(s, Alloc) and s.strides is None),
            *(b.name for s in program.steps if isinstance(s, Post) for b in s.written),
            *(v.buffer.name for v in made if v.placement.is_row_major(v.tensor.extents)),
        }
        self._shaped_as = _reduced_in_place(program.steps)
        body = list(filter(None, map(self._conversion, program.inputs)))
        body += [self._statement(step) for step in program.steps]
        # So that autograd notices, if it has saved one of these.
        body += [f"mark_changed({name})" for name in program.updated]
        outputs = (
            self._view(output)
            if isinstance(output, View)
            else f"{self._global('zeros', partial(_zeros, output))}()"
            for output in program.outputs
        )
        body.append(f"return [{', '.join(outputs)}]")
        heading = f"def run({', '.join(value.name for value in program.inputs)}):"
        self.source = "\n    ".join([heading, *body])
        self._code = compile(self.source, "<shardfuse host program>", "exec")

    def bind(self, binding: Binding) -> Run:
        """Compiles the kernels that these sizes need. It moves no data."""
        if self._latest is None:  # all at once, so that they compile side by side
            calls = {s.expr.op: s for s in self.program.steps if isinstance(s, Call)}
            with ThreadPoolExecutor() as pool:
                routines = [pool.submit(_library_call, call, binding) for call in calls.values()]
                binding.backend.bind(self.program.kernels, binding.sizes)
            for routine in routines:
                routine.result()
        self._latest = current = self._globals_at(binding, self._latest)

        def resize(loads: Sizes) -> None:
            nonlocal current
            sizes = {**current.binding.sizes, **loads}
            current = self._globals_at(replace(binding, sizes=sizes), current)
            namespace.update(current.values)

        namespace: dict[str, Any] = current.values | {"resize": resize}
        namespace["__name__"] = __name__  # so that its frame is not taken for the user's
        namespace["mark_changed"] = torch.autograd.graph.increment_version
        exec(self._code, namespace)
        run: Run = namespace["run"]
        return run

    def _globals_at(self, binding: Binding, before: _Globals | None) -> _Globals:
        """Makes again only what a changed size bears on. A decoded token changes very little."""
        kept: dict[str, Any] = {}
        reads: dict[str, set[str]] = {}
        if before is not None and before.binding.differs_only_in_sizes(binding):
            old, made, reads = before.binding.sizes, before.values, before.reads
            changed = {name for name, n in old.items() if binding.sizes.get(name) != n}
            kept = {name: made[name] for name in made if changed.isdisjoint(reads[name])}
        sizes, reads = _WatchedSizes(binding.sizes), dict(reads)
        watched = replace(binding, sizes=sizes)
        for name, make in self._globals.items():
            if name not in kept:
                reads[name] = sizes.read = set()
                kept[name] = make(watched)
        return _Globals(binding, kept, reads)

    def _global(self, prefix: str, make: Callable[[Binding], object]) -> str:
        name = f"{prefix}{len(self._globals)}"
        self._globals[name] = make
        return name

    def _conversion(self, value: Val) -> str | None:
        """Brings an input that the host holds into the form that kernels take."""
        name = value.name
        if not isinstance(value, TensorView):
            dtype = value.data_type
            kind = "complex" if dtype.is_complex else "float" if dtype.is_floating else "int"
            return f"{name} = {kind}({name})"
        if value.is_host_scalar:
            return f"{name} = {name}.to({self._global('device', lambda at: at.backend.device)})"
        return None

    def _empty(self, tensor: TensorView, strides: Shape | None = None) -> str:
        return f"{self._global('empty', partial(_allocator, tensor, strides))}()"

    def _statement(self, step: Step) -> str:
        match step:
            case Alloc(buffer, reuse, strides):
                made = (
                    reuse.name
                    if reuse
                    else self._empty(self._shaped_as.get(buffer, buffer), strides)
                )
                return f"{buffer.name} = {made}"
            case Launch(kernel):
                launch = self._global("launch", lambda at: at.wrap(step, _launcher(step, at)))
                arguments = [self._address(pointer) for pointer in kernel.nest.pointers]
                arguments += [parameter.scalar.name for parameter in kernel.nest.parameters]
                return f"{launch}({', '.join(arguments)})"
            case Call(expr, inputs, outputs):
                call = self._global(expr.op.name, lambda at: at.wrap(step, _library_call(step, at)))
                targets = "".join(f"{view.buffer.name}, " for view in outputs)
                return f"{targets}= {call}({', '.join(map(self._view, inputs))})"
            case Post(communication, source):
                post = self._global(communication.kind, lambda at: at.wrap(step, _poster(step, at)))
                read = self._view if communication.is_routed else self._elements
                given = (str(view and read(view)) for view in (source, *step.others))
                return f"wait{communication.expr.number} = {post}({', '.join(given)})"
            case CountLoads(expr, offsets):
                count = self._global("count", partial(_counter, expr))
                return f"resize({count}({self._view(offsets)}))"
            case Wait(post):
                name = f"wait{post.communication.expr.number}"
                return f"{post.target.name if post.target else '_'} = {name}(); del {name}"
            case Free(buffers):
                return f"del {', '.join(buffer.name for buffer in buffers)}"

    def _address(self, pointer: Pointer) -> str:
        address = f"{pointer.buffer.name}.data_ptr()"
        if pointer.offset == 0:
            return address
        distance = pointer.offset * pointer.buffer.data_type.itemsize
        return f"{address} + {self._global('offset', lambda at: evaluate(distance, at.sizes))}"

    def _elements(self, view: View) -> str:
        """For a reader that takes any shape."""
        is_all = product(view.tensor.extents) == product(view.buffer.extents)
        if (
            is_all
            and view.buffer.name in self._row_major
            and view.placement.is_row_major(view.tensor.extents)
        ):
            return view.buffer.name
        return self._view(view)

    def _view(self, view: View) -> str:
        tensor, buffer = view.tensor, view.buffer
        is_same = buffer.name in self._row_major and tensor.extents == buffer.extents
        if view.is_whole or (is_same and view.placement.is_row_major(tensor.extents)):
            return buffer.name
        return f"{self._global('view', partial(_viewer, view))}({view.buffer.name})"


def _reduced_in_place(steps: Sequence[Step]) -> dict[TensorView, TensorView]:
    """Buffers that only kernels and one all-reduce see, each with the all-reduce's result.

    Such a buffer is made in the result's shape, as a view would take as long as a small kernel.
    """
    seen = Counter(x for s in steps if isinstance(s, Call | Post | CountLoads) for x in s.buffers)
    return {
        step.source.buffer: step.target
        for step in steps
        if isinstance(step, Post) and step.communication.kind is Kind.all_reduce
        if step.source and step.target and step.source.is_whole and step.may_overwrite
        if seen[step.source.buffer] == 1
    }


def _launcher(step: Launch, at: Binding) -> Callable[..., None]:
    return at.backend.bind([step.kernel], at.sizes)[0]


def _allocator(
    tensor: TensorView, strides: Shape | None, at: Binding
) -> Callable[[], torch.Tensor]:
    shape = at.shape(tensor)
    empty = at.backend.allocator(shape, TORCH_DTYPES[tensor.data_type])
    if strides is None:
        return empty
    steps = evaluate_all(strides, at.sizes)
    return lambda: empty().as_strided(shape, steps)


def _zeros(tensor: TensorView, at: Binding) -> Callable[[], torch.Tensor]:
    """For another mesh's result. It has the shape of a shard, and takes no memory."""
    shape, zero = at.shape(tensor), at.backend.allocator((), TORCH_DTYPES[tensor.data_type])
    return lambda: zero().zero_().expand(shape)


def _counter(expr: Expr, at: Binding) -> Callable[[torch.Tensor], Sizes]:
    counting = expr.attrs.resized(lambda size: evaluate(size, at.sizes))
    return lambda offsets: loads(counting, group_ends(offsets, evaluate(counting.count, {})), {})


def _viewer(view: View, at: Binding) -> Callable[[torch.Tensor], torch.Tensor]:
    shape, offset = at.shape(view.tensor), evaluate(view.placement.offset, at.sizes)
    if 0 in shape:
        return lambda buffer: buffer.new_empty(shape)
    strides = evaluate_all(view.placement.strides, at.sizes)
    return lambda buffer: buffer.as_strided(shape, strides, buffer.storage_offset() + offset)


def _library_call(step: Call, at: Binding) -> Callable[..., Sequence[torch.Tensor]]:
    if step.expr.op is SEED:
        seed = at.seed
        assert seed is not None
        return lambda: [seed.clone()]
    function = LIBRARY[step.expr.op]
    attrs = step.expr.attrs.resized(lambda size: evaluate(size, at.sizes))
    given, made = ([_strided(view, at) for view in side] for side in (step.inputs, step.outputs))
    if routine := at.backend.routine(step.expr.op, attrs, given, made):
        return routine
    planned = [result.strides for result in made]

    def call(*inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        return list(map(_with_strides, function(inputs, attrs, len(planned)), planned))

    return call


def _strided(view: View, at: Binding) -> Strided:
    strides = evaluate_all(view.placement.strides, at.sizes)
    return Strided(at.shape(view.tensor), strides, TORCH_DTYPES[view.tensor.data_type])


def _with_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """A library chooses its result's memory order, and later kernels count on the planned one."""
    actual = tensor.stride()
    if actual == strides or all(
        n == 1 or a == b for n, a, b in zip(tensor.shape, actual, strides, strict=True)
    ):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _waiting_in(communication: Communication) -> str:
    team = reprlib.repr(list(communication.team))
    return f"in {communication.kind} with ranks {team}, for {communication.cause}"


def _poster(step: Post, at: Binding) -> Callable[..., object]:
    communication, transport = step.communication, at.transport()
    watched = WatchedTransport(transport, at.ledger, partial(_waiting_in, communication))
    result = results(communication.expr)[0]
    exchange: Exchange | RoutedExchange
    if communication.is_routed:
        exchange, traffic = RoutedExchange(communication, at.sizes, watched, step.is_overlapped), ""
    else:
        transfer = communication.transfer(at.sizes, step.is_overlapped)
        shapes, dtype = step.local_shapes(at.sizes), TORCH_DTYPES[result.data_type]
        exchange = Exchange(transfer, shapes, dtype, at.backend, watched, step.may_overwrite)
        sent, received = (sum(x.slots) * dtype.itemsize for x in (transfer.sent, transfer.received))
        traffic = f", {sent} bytes in, {received} bytes out"
    if "communication" not in at.dump.names:
        return exchange.post
    line = f"{step}\n  backend={transport.name}{traffic}\n  {communication.cause}"

    def post_aloud(*given: Any) -> object:
        at.dump("communication", lambda: line)
        return exchange.post(*given)

    return post_aloud
