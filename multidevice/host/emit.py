"""Prints a host program as a plain Python function, so that a warm call only launches.

All that depends on sizes is a global of that function, worked out once for each set of sizes.
In a loop, such a global has an entry for each step, as has a variable that outlasts its task.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar, cast

import torch

from shardfuse.codegen.lowering.nest import Pointer
from shardfuse.ir.extent import Sizes, evaluate, product
from shardfuse.ir.formats.printer import indented
from shardfuse.ir.graph.loops import Loop, Scope, Task, indices_of
from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.ir.graph.values import Val
from shardfuse.launch.communicator import Communicator
from shardfuse.launch.transport import Kind
from shardfuse.multidevice.host import binding as bound
from shardfuse.multidevice.host.binding import Binding
from shardfuse.multidevice.host.exchange import IN_PLACE
from shardfuse.multidevice.host.failures import Failures
from shardfuse.multidevice.host.host_ir import (
    Carry,
    CountRows,
    Deliver,
    Drain,
    Fetch,
    For,
    Free,
    HostProgram,
    Pause,
    Post,
    Release,
    Step,
    Take,
    Verdict,
    Wait,
    walk,
)
from shardfuse.multidevice.host.variables import ByStep, indexed_variables, wait_name
from shardfuse.runtime.cpu.backend import for_results
from shardfuse.runtime.kernels.kernel import Run
from shardfuse.runtime.scheduling.failures import can_fail
from shardfuse.runtime.scheduling.steps import Alloc, Launch, LibraryCall, View

T = TypeVar("T")


class _WatchedSizes(dict[str, int]):
    """Notes the symbols that are looked up."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.read: set[str] = set()
        self._made: dict[int, tuple[Any, dict[str, int | None]]] = {}

    def __getitem__(self, name: str) -> int:
        self.read.add(name)
        return super().__getitem__(name)

    def once(self, form: int, make: Callable[[Binding], T], at: Binding) -> T:
        """Steps of one form, as layers have, share what is made for the first."""
        made, read = self._made.get(form, (None, None))
        if read is None or not read.items() <= self.items():  # a loop's index may have moved on
            outer, self.read = self.read, set()
            made, read = make(at), {name: self.get(name) for name in self.read}
            self._made[form], self.read = (made, read), outer
        self.read.update(read)
        return cast(T, made)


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
        self._forms: dict[Hashable, int] = {}
        self._new: list[str] = []  # the globals of the step being printed
        self._scope: Scope = ()  # of the step being printed
        self._steps = steps = [step for _, step in walk(program.steps)]
        self._row_major = {x.name for step in steps for x in _row_major_buffers(step)}
        self._shaped_as = _reduced_in_place(steps)
        internal = set(program.internal)
        public = [x for place, x in enumerate(program.outputs) if place not in internal]
        self._returned = _returned_buffers(steps, public)
        self._indices = indexed_variables(program.steps)
        self._opening = list(filter(None, map(self._conversion, program.inputs)))
        self._opening += [f"{name} = ByStep()" for name in self._indices]
        self._in_flight: list[str] = []  # the waits that are due, at the step being printed
        self._failures = Failures() if any(isinstance(s, Verdict) for s in program.steps) else None
        if (failures := self._failures) is not None:  # an interrupted call may have left some
            self._opening.append(f"{self._global('forget', lambda at: failures.met.clear)}()")
        if program.has_courier:
            self._opening.append(f"courier.begin({self._constant('order', program.handoffs)})")
        self.statements: list[str] = []
        self._made_for: list[list[str]] = []  # each step's globals
        for step in program.steps:
            self._new = []
            self.statements.append(self._statement(step))
            self._made_for.append(self._new)
        self._new = []
        # So that autograd notices, if it has saved one of these.
        self._closing = [f"mark_changed({name})" for name in program.updated]
        self._closing += ["courier.end()"] * program.has_courier
        self._pauses = Pause() in program.steps
        outputs = ", ".join(map(self._output, program.outputs))
        self._closing.append(f"{'yield' if self._pauses else 'return'} [{outputs}]")
        self.source = self.source_of("run", self.statements)
        self._code = compile(self.source, "<shardfuse host program>", "exec")

    def source_of(self, name: str, statements: Sequence[str], others: Sequence[str] = ()) -> str:
        """A function from the program's inputs, and these other parameters, to its outputs."""
        inputs = [*(value.name for value in self.program.inputs), *others]
        inputs += ["courier"] * self.program.has_courier
        return function_source(name, inputs, [*self._opening, *statements, *self._closing])

    def symbols_read(self) -> Callable[[int], set[str]]:
        """For a step's place: the sizes that it depended on, when the program was last bound."""
        assert self._latest is not None
        reads = self._latest.reads
        return lambda place: {symbol for name in self._made_for[place] for symbol in reads[name]}

    def bind(self, binding: Binding) -> Run:
        """Compiles the kernels that these sizes need. It moves no data."""
        if self._latest is None:  # all at once, so that they compile side by side
            calls = {s.expr.op: s for s in self._steps if isinstance(s, LibraryCall)}
            with ThreadPoolExecutor() as pool:
                routines = [
                    pool.submit(bound.library_call, call, binding) for call in calls.values()
                ]
                binding.backend.bind(self.program.kernels, binding.sizes)
            for routine in routines:
                routine.result()
        self._latest = current = self._globals_at(binding, self._latest)

        def resize(row_counts: Sizes) -> None:
            nonlocal current
            sizes = {**current.binding.sizes, **row_counts}
            current = self._globals_at(replace(binding, sizes=sizes), current)
            namespace.update(current.values)

        namespace: dict[str, Any] = current.values | {"resize": resize, "ByStep": ByStep}
        namespace["__name__"] = __name__  # so that its frame is not taken for the user's
        namespace["mark_changed"] = torch.autograd.graph.increment_version
        exec(self._code, namespace)
        run: Run = namespace["run"]
        return partial(_until_pause, run) if self._pauses else run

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
        for task in reversed(self._scope):
            make = partial(_for_each_step, task.loop, make)
        self._globals[name] = make
        self._new.append(name)
        return name + "".join(f"[{index}]" for index in indices_of(self._scope))

    def _shared(self, make: Callable[[Binding], T], *form: Hashable) -> Callable[[Binding], T]:
        """`form` is all that `make` depends on, but for the Binding."""
        number = self._forms.setdefault(form, len(self._forms))
        return lambda at: cast(_WatchedSizes, at.sizes).once(number, make, at)

    def _variable(self, name: str) -> str:
        return name + "".join(f"[{index}]" for index in self._indices.get(name, ()))

    def _constant(self, prefix: str, value: object) -> str:
        return self._global(prefix, lambda at: value)

    def _output(self, output: View | TensorView | None) -> str:
        if isinstance(output, TensorView):
            return f"{self._global('zeros', partial(bound.zeros, output))}()"
        return "None" if output is None else self._view(output)

    def _pooled(
        self, step: Alloc | LibraryCall | Post, make: Callable[[Binding], T], *form: Hashable
    ) -> Callable[[Binding], T]:
        """It takes memory from the pool that suits the step's buffers."""

        def for_caller(at: Binding) -> T:
            return make(replace(at, backend=for_results(at.backend)))

        is_own = self._returned.isdisjoint(buffer.name for buffer in step.written)
        chosen = make if is_own else for_caller
        return self._shared(chosen, is_own, *form) if form else chosen

    def _conversion(self, value: Val) -> str | None:
        """Brings an input that the host holds into the form that kernels take."""
        name = value.name
        if not isinstance(value, TensorView):
            dtype = value.data_type
            kind = "complex" if dtype.is_complex else "float" if dtype.is_floating else "int"
            return f"{name} = {kind}({name})"
        if value.is_host_scalar:
            return f"{name} = {self._global('upload', bound.uploader)}({name})"
        return None

    def _statement(self, step: Step) -> str:
        def variable(buffer: TensorView) -> str:
            return self._variable(buffer.name)

        match step:
            case For():
                return self._loop(step)
            case Carry(buffer, view) if view.buffer in self.program.inputs:  # it may be released
                return f"{variable(buffer)} = {self._new_view(view)}"
            case Carry(buffer, view):
                return f"{variable(buffer)} = {self._view(view)}"
            case Take(buffer, carried):
                return f"{variable(buffer)} = {variable(carried)}; del {variable(carried)}"
            case Drain(post, keeps_results):
                steps = self._variable(wait_name(post)).rpartition("[")[0]
                return f"{steps}.{'settle' if keeps_results else 'drain'}()"
            case Alloc(buffer, reuse) if reuse is not None:
                return f"{variable(buffer)} = {variable(reuse)}"
            case Alloc(buffer, _, strides):
                like = self._shaped_as.get(buffer, buffer)
                allocator = partial(bound.allocator, like, strides)
                empty = self._pooled(step, allocator, like.extents, like.data_type, strides)
                return f"{variable(buffer)} = {self._global('empty', empty)}()"
            case Launch(kernel, pointers):
                launch = self._global("launch", self._launcher(step))
                arguments = list(map(self._address, pointers))
                arguments += [parameter.scalar.name for parameter in kernel.nest.parameters]
                return f"{launch}({', '.join(arguments)})"
            case LibraryCall(expr, inputs, outputs):
                call = self._global(expr.op.name, self._caller(step))
                targets = "".join(f"{variable(view.buffer)}, " for view in outputs)
                return (
                    f"{targets}{'= ' * bool(outputs)}{call}({', '.join(map(self._view, inputs))})"
                )
            case Post(communication, source):
                poster = self._global(
                    communication.kind, self._pooled(step, partial(self._poster, step))
                )
                read = self._view if communication.is_routed else self._elements
                given = (str(view and read(view)) for view in (source, *step.others))
                self._in_flight += [wait_name(step)] * (not self._scope)
                return f"{self._variable(wait_name(step))} = {poster}({', '.join(given)})"
            case CountRows(expr, offsets):
                count = self._global("count", partial(bound.counter, expr))
                return f"resize({count}({self._view(offsets)}))"
            case Wait(post):
                self._in_flight = [name for name in self._in_flight if name != wait_name(post)]
                wait = self._variable(wait_name(post))
                return f"{variable(post.target) if post.target else '_'} = {wait}(); del {wait}"
            case Free(buffers):
                return f"del {', '.join(map(variable, buffers))}"
            case Fetch(tag, buffer):
                return f"{buffer.name} = courier.fetch({self._constant('tag', tag)})"
            case Deliver(tag, view):
                return f"courier.deliver({self._constant('tag', tag)}, {self._output(view)})"
            case Release(buffer):
                return f"{buffer.name}.set_()"
            case Pause():
                return "yield"
            case Verdict():
                verdict = self._global("verdict", partial(self._verdict, step))
                return f"{verdict}({', '.join(self._in_flight)})"

    def _loop(self, step: For) -> str:
        outer, index, is_plain = self._scope, step.loop.index, len(step.tasks) == 1
        order = self._constant("order", step.loop.steps if is_plain else step.order)
        lines = [f"for {'' if is_plain else f'task_{index}, '}{index} in {order}:"]
        for place, (number, steps) in enumerate(step.tasks.items()):
            self._scope = (*outer, Task(step.loop, number))
            body = list(map(self._statement, steps))
            test = f"{'elif' if place else 'if'} task_{index} == {number}:"
            lines += _indented(body if is_plain else [test, *_indented(body)])
        self._scope = outer
        return "\n".join(lines)

    def _launcher(self, step: Launch) -> Callable[[Binding], object]:
        def launcher(at: Binding) -> Callable[..., None]:
            launch = at.backend.bind([step.kernel], at.sizes)[0]
            is_on_cpu = at.backend.device.type == "cpu"
            if self._failures and is_on_cpu and any(map(can_fail, step.kernel.exprs)):
                return self._failures.deferring(launch, lambda: None)
            return launch

        shared = self._shared(launcher, step.kernel)
        return lambda at: at.wrap(step, shared(at), at.sizes)

    def _caller(self, step: LibraryCall) -> Callable[[Binding], object]:
        def caller(at: Binding) -> Callable[..., Sequence[torch.Tensor]]:
            call = bound.library_call(step, at)
            if self._failures and can_fail(step.expr):
                made = [bound.strided(view, at) for view in step.outputs]
                return self._failures.deferring(call, lambda: [bound.filled(x, at) for x in made])
            return call

        views = (tuple(map(_form_of, side)) for side in (step.inputs, step.outputs))
        shared = self._pooled(step, caller, step.expr.op, step.expr.attrs, *views)
        return lambda at: at.wrap(step, shared(at), at.sizes)

    def _poster(self, step: Post, at: Binding) -> Callable[..., object]:
        if step.communication.is_idle(at.sizes):
            return lambda source: lambda: source
        return at.wrap(step, bound.poster(step, at, self._failures), at.sizes)

    def _verdict(self, step: Verdict, at: Binding) -> Callable[..., None]:
        assert self._failures is not None
        if at.backend.device.type != "cpu" and not step.is_needed_on_gpu:
            return lambda *in_flight: None
        return self._failures.verdict(Communicator.instance())

    def _address(self, pointer: Pointer) -> str:
        address = f"{self._variable(pointer.buffer.name)}.data_ptr()"
        if pointer.offset == 0:
            return address
        distance = pointer.offset * pointer.buffer.data_type.itemsize
        return f"{address} + {self._global('offset', lambda at: evaluate(distance, at.sizes))}"

    def _elements(self, view: View) -> str:
        """For a reader that takes any shape."""
        is_all = product(view.tensor.extents) == product(view.buffer.extents)
        is_plain = is_all and self._is_row_major(view)
        return self._variable(view.buffer.name) if is_plain else self._view(view)

    def _view(self, view: View) -> str:
        has_same_shape = view.tensor.extents == view.buffer.extents
        if view.is_whole or (has_same_shape and self._is_row_major(view)):
            return self._variable(view.buffer.name)
        return self._new_view(view)

    def _new_view(self, view: View) -> str:
        viewer = self._global("view", self._shared(partial(bound.viewer, view), _form_of(view)))
        return f"{viewer}({self._variable(view.buffer.name)})"

    def _is_row_major(self, view: View) -> bool:
        """Whether both it and its buffer are."""
        shape = view.tensor.extents
        return view.buffer.name in self._row_major and view.placement.is_row_major(shape)


def function_source(name: str, parameters: Sequence[str], body: Sequence[str]) -> str:
    return "\n".join([f"def {name}({', '.join(parameters)}):", *_indented(body)])


def _form_of(view: View) -> Hashable:
    return view.tensor.extents, view.tensor.data_type, view.placement.strides, view.placement.offset


def _indented(statements: Sequence[str]) -> list[str]:
    return indented(statements, depth=2)


def _for_each_step(loop: Loop, make: Callable[[Binding], object], at: Binding) -> dict[int, object]:
    """Most do not look at the index, and are made once."""
    sizes, made = cast(_WatchedSizes, at.sizes), {}
    for step in loop.steps:
        sizes[loop.index] = step
        made[step] = make(at)
        if loop.index not in sizes.read:
            return dict.fromkeys(loop.steps, made[step])
    return made


def _until_pause(run: Callable[..., Any], *inputs: object) -> Any:
    """Returns what does the rest, and gives the outputs."""
    next(steps := run(*inputs))
    return partial(next, steps)


def _row_major_buffers(step: Step) -> list[TensorView]:
    """Of those that it makes."""
    if isinstance(step, LibraryCall):
        return [v.buffer for v in step.outputs if v.placement.is_row_major(v.tensor.extents)]
    if isinstance(step, Alloc) and step.strides is None:
        return [step.buffer]
    return step.written if isinstance(step, Post | Carry | Take) else []


def _returned_buffers(steps: Sequence[Step], outputs: Sequence[object]) -> set[str]:
    """Those of the outputs, and those whose memory an output may take over."""
    names = {output.buffer.name for output in outputs if isinstance(output, View)}
    for step in reversed(steps):
        if isinstance(step, Post) and step.communication.kind not in IN_PLACE:
            continue
        if isinstance(step, Alloc | Post | Carry) and any(x.name in names for x in step.written):
            names.update(buffer.name for buffer in step.buffers)
    return names


def _reduced_in_place(steps: Sequence[Step]) -> dict[TensorView, TensorView]:
    """Buffers that only kernels and one all-reduce see, each with the all-reduce's result.

    Such a buffer is made in the result's shape, as a view would take as long as a small kernel.
    """
    seen = Counter(
        x
        for s in steps
        if isinstance(s, LibraryCall | Post | CountRows | Deliver | Carry | Take)
        for x in s.buffers
    )
    return {
        step.source.buffer: step.target
        for step in steps
        if isinstance(step, Post) and step.communication.kind is Kind.all_reduce
        if step.source and step.target and step.source.is_whole and step.may_overwrite
        if seen[step.source.buffer] == 1
    }
