"""Runs a function once on fake tensors, and its backward too, and keeps what it did."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import torch

from shardfuse.frontend.pytorch.capture.attention import WholeAttention
from shardfuse.frontend.pytorch.capture.backward import Backward, Leaves, record_backward
from shardfuse.frontend.pytorch.capture.canonical import ordered, shared_name
from shardfuse.frontend.pytorch.capture.checkpoints import recorded_checkpoints
from shardfuse.frontend.pytorch.capture.following import FollowedRecording, StandIns, for_real
from shardfuse.frontend.pytorch.capture.inputs import HeldNumber, Inputs
from shardfuse.frontend.pytorch.capture.masks import Masks
from shardfuse.frontend.pytorch.capture.outcome import Results, outcome_of
from shardfuse.frontend.pytorch.capture.readings import Readings
from shardfuse.frontend.pytorch.capture.recurrent import unrolled_recurrence
from shardfuse.frontend.pytorch.capture.signature import Like
from shardfuse.frontend.pytorch.graph.assumptions import Assumption
from shardfuse.frontend.pytorch.graph.breaks import Break, Breaking, Reading
from shardfuse.frontend.pytorch.graph.nodes import RECORDING, CaptureError, Node, Value, operands_of
from shardfuse.frontend.pytorch.graph.results import Outcome, View
from shardfuse.frontend.pytorch.graph.symbols import Broken, Numbers, Symbols
from shardfuse.frontend.pytorch.graph.trees import Builder, Flattener, Structure
from shardfuse.frontend.pytorch.state.access import can_be_symbol, is_same_atom
from shardfuse.frontend.pytorch.state.guard import Guard
from shardfuse.frontend.pytorch.state.messages import Message
from shardfuse.frontend.pytorch.state.reach import Reach, Unrepeatable
from shardfuse.frontend.pytorch.state.settings import torch_settings
from shardfuse.frontend.pytorch.state.tracing import Tracer
from shardfuse.frontend.pytorch.torch_private import (
    compiling_flag_set,
    enable_python_dispatcher,
    hooks_of,
    without_saved_tensors_hooks,
)
from shardfuse.garbage import collector_paused
from shardfuse.multidevice.execution.listing import Order
from shardfuse.progress import progress
from shardfuse.runtime.cuda.uploads import uploaded
from shardfuse.runtime.torch_private import FakeTensor
from shardfuse.segmenter.regions import RECOMPUTED
from shardfuse.stack import calling_line

# torch keeps some of a capture's state for the whole process.
_ONE_AT_A_TIME = threading.RLock()


@dataclass
class Capture:
    symbols: Symbols
    source: str
    outcome: Outcome
    nodes: Sequence[Node] = ()
    # The distinct tensor arguments, then the tensors that the function finds by itself.
    inputs: list[Value] = field(default_factory=list)
    # Each of the latter: its number among the guard's objects, or else the very tensor.
    lifted: list[int | torch.Tensor] = field(default_factory=list)
    order: Order | None = None
    held_numbers: list[HeldNumber] = field(default_factory=list)
    updates: dict[Value, Value] = field(default_factory=dict)
    # By input's place, an update that autograd must see. It is a result, which the call copies in.
    overwritten: dict[int, Value] = field(default_factory=dict)
    # The places of inputs that the function makes require a gradient, or that must be contiguous.
    made_differentiable: list[int] = field(default_factory=list)
    contiguous: list[int] = field(default_factory=list)
    # Attributes that the function looked for on a tensor, which no argument may have.
    absent_attributes: list[str] = field(default_factory=list)
    messages: Sequence[Message] = ()
    backward: Backward | None = None
    first_check_of_backward: int = 0  # among the guard's
    # The arguments that are neither parameters nor have gradients.
    data: list[Value] = field(default_factory=list)
    assumptions: list[Assumption] = field(default_factory=list)
    breaks: Sequence[Break] = ()
    # The last inputs, if the programs before the breaks have been cut off.
    carried: Sequence[Value] = ()
    # What stopped it after it had guessed at a break. It then only serves to read the true values.
    failure: Exception | None = None

    @property
    def argument_count(self) -> int:
        return len(self.inputs) - len(self.lifted) - len(self.carried)

    @property
    def ends(self) -> list[Value]:
        """What its last program and its backward return."""
        leaves = (x.base if isinstance(x, View) else x for x in self.outcome.leaves)
        gradients = self.backward.gradients.values() if self.backward else ()
        changed = (*self.updates.values(), *self.overwritten.values())
        return [*(x for x in leaves if isinstance(x, Value)), *changed, *gradients]

    def misfit(self, numbers: Numbers, readings: Sequence[Reading]) -> Broken | None:
        """Why it does not serve a call with these numbers, and these values at the first breaks."""
        numbers = list(numbers)
        for at, reading in zip(self.breaks, readings, strict=False):
            for was, now, is_symbol in zip_longest(at.reading, reading, at.is_symbol):
                is_alike = is_symbol and type(now) is type(was) and can_be_symbol(now)
                if not is_alike and not is_same_atom(was, now):
                    return Broken(f"{at.source} read {was}, and now reads {now}")
                numbers += [now] * is_symbol
        return self.symbols.broken(numbers)


def capture(
    function: Callable[..., Any],
    arguments: Flattener,
    structure: Structure,
    varying: Sequence[Any],
    varying_state: Collection[str],
    keeps_views: bool,
    breaking: Breaking | None,
    is_canonical: bool,
) -> tuple[Capture | Exception, Guard]:
    """Returns the capture, or why there is none, and the guard of the state that it read.

    Either way, that state is left as it was. `structure` is that of (args, kwargs). `varying` says,
    for each leaf, what may change: a bool for a number, and for a tensor one for each axis.
    """
    made: Capture | Exception
    with _ONE_AT_A_TIME, progress("capturing"), collector_paused(), _as_compiling():
        run = _Run(inputs := Inputs(varying_state), breaking, is_canonical)
        try:
            made = run.capture(function, arguments, structure, varying, keeps_views)
        except Unrepeatable as error:
            made = run.failed(CaptureError(str(error)))
        except Exception as error:
            made = run.failed(error)
        finally:
            guard = inputs.snapshot.restore()
            run.recording.close()
    if changes := guard.bind([function, *arguments.opaque]):
        made = CaptureError(f"the function reads what a capture disturbs: {changes[0].text}")
    return made, guard


class _Run:
    def __init__(self, inputs: Inputs, breaking: Breaking | None, is_canonical: bool) -> None:
        self._inputs, self._snapshot, self._is_canonical = inputs, inputs.snapshot, is_canonical
        self._reach = Reach(inputs.snapshot)
        self._tracer = Tracer(self._reach, for_real, inputs.symbols.is_of_sizes)
        self._readings = breaking and Readings(breaking, inputs.symbols)
        self.recording = FollowedRecording(inputs, self._readings, self._tracer)
        self._stand_ins = StandIns(self.recording, self._tracer)
        # For each input: the real tensor, its stand-in, its value, and its history at the start.
        self._real: list[torch.Tensor] = []
        self._fakes: list[torch.Tensor] = []
        self._values: list[Value] = []
        self._histories: list[tuple[bool, Any]] = []
        self._argument_count = 0

    def capture(
        self,
        function: Callable[..., Any],
        arguments: Flattener,
        structure: Structure,
        varying: Sequence[Any],
        keeps_views: bool,
    ) -> Capture:
        snapshot, recording, symbols = self._snapshot, self.recording, self._inputs.symbols
        source, settings = calling_line(), torch_settings()
        leaves, data = self._stand_in_for(arguments.leaves, varying)
        builder = Builder(iter(leaves), (), arguments.opaque)
        positional, named = builder.build(structure)
        self._reach.start_at([function, *arguments.opaque])
        for holder in builder.holders:
            self._reach.use_constant(type(holder), type(holder).__name__)
        by_input = dict(zip(self._values, enumerate(self._real), strict=True))
        self._masks = masks = Masks(recording.nodes, by_input, symbols.is_true)

        def call() -> Any:
            with self._stand_ins, self._tracer.following():
                return function(*positional, **named)

        with self._modes(masks):
            outcome = outcome_of(call, builder.holders, arguments.inner_holders, snapshot)
            if torch_settings() != settings:
                raise CaptureError("the function changes the grad mode, autocast or default dtype")
            made = Capture(symbols, source, outcome, inputs=self._values, data=data)
            self._note_lifted()
            results = Results(recording, self._fakes)
            self._note_updates(made, results)
            self._refuse_new_attributes([*self._fakes, *outcome.leaves])
            results.describe(outcome, keeps_views)
            self._note_lifted()
            made.nodes, made.contiguous = list(recording.nodes), self._contiguous(made)
            made.messages = list(self._tracer.messages)
            made.first_check_of_backward = snapshot.count_checks()
            made.backward = self._backward(results.computed)
            self._note_lifted()
        if self._tracer.messages[len(made.messages) :]:
            raise CaptureError("the function's backward prints or logs")
        return self._finished(made)

    def failed(self, error: Exception) -> Capture | Exception:
        """A wrong guess may be to blame, and then the programs up to the breaks will show it."""
        if self._readings is None or not self._readings.has_guessed:
            return error
        self._note_lifted()
        nothing = Outcome(Flattener().flatten(None), {}, [], [], set())
        nodes, symbols = list(self.recording.nodes), self._inputs.symbols
        made = Capture(symbols, calling_line(), nothing, nodes, self._values, failure=error)
        try:
            return self._finished(made)
        except CaptureError as other:
            return other

    def _finished(self, made: Capture) -> Capture:
        shapes = {id(y.shape): y.shape for node in self.recording.nodes for y in node.results if y}
        made.symbols.settle(size for shape in shapes.values() for size in shape)
        made.lifted, made.held_numbers = self._lifted(), self._inputs.held_numbers
        made.assumptions = list(self._masks.assumptions)
        made.absent_attributes = sorted(self._tracer.missed_attributes)
        made.breaks = self._readings.breaks if self._readings else ()
        names = map(self._name, self._real[self._argument_count :])
        made.order = Order(tuple(names), self._is_canonical)
        if self._is_canonical:
            _put_in_order(made)
        return made

    def _stand_in_for(
        self, leaves: Sequence[Any], varying: Sequence[Any]
    ) -> tuple[list[Any], list[Value]]:
        """Returns the stand-ins, and the inputs that are data."""
        stand_ins: list[Any] = []
        data, fakes = [], {}
        for leaf, varies in zip(leaves, varying, strict=True):
            if not isinstance(leaf, torch.Tensor):
                stand_ins.append(self._inputs.symbols.number(leaf) if varies else leaf)
                continue
            if id(leaf) not in fakes:
                sizes = stand_ins[varies.leaf] if isinstance(varies, Like) else varies
                fakes[id(leaf)] = fake = self._inputs.argument(leaf, sizes)
                self._add_input(leaf, fake, value := self.recording.add_input(fake), fake.grad_fn)
                data += [value] * bool(varies and not leaf.requires_grad)
            stand_ins.append(fakes[id(leaf)])
        self._argument_count = len(fakes)
        return stand_ins, data

    def _add_input(
        self, real: torch.Tensor, fake: torch.Tensor, value: Value, history: Any
    ) -> None:
        self._real.append(real)
        self._fakes.append(fake)
        self._values.append(value)
        self._histories.append((real.requires_grad, history))

    def _note_lifted(self) -> None:
        new = self.recording.lifted_inputs[len(self._real) - self._argument_count :]
        if self._is_canonical:
            new.sort(key=lambda lifted: self._name(lifted[0]))
        for real, value in new:
            self._add_input(real, self.recording.fake(real), value, None)

    def _name(self, lifted: torch.Tensor) -> str:
        return shared_name(self._snapshot.path_of(lifted))

    def _note_updates(self, made: Capture, results: Results) -> None:
        for place, (fake, start) in enumerate(zip(self._fakes, self._values, strict=True)):
            requires_grad, history = self._histories[place]
            contents = self.recording.contents(fake)
            is_reshaped = contents.view is not None and contents.view.op != "constrain"
            if hooks_of(fake) or is_reshaped or (requires_grad and not fake.requires_grad):
                raise CaptureError("the function hooks, detaches or reshapes an input in place")
            if fake.grad_fn is not history:
                made.overwritten[place] = results.value_of(fake)
            elif contents.root.value is not start:
                made.updates[start] = contents.root.value
            if fake.is_leaf and fake.requires_grad and not requires_grad:
                made.made_differentiable.append(place)

    def _refuse_new_attributes(self, leaves: Sequence[Any]) -> None:
        named = self._snapshot.attribute_names - self._inputs.attributes_of_a_stand_in
        fakes = (leaf for leaf in leaves if isinstance(leaf, FakeTensor))
        if new := sorted(name for fake in fakes for name in named.intersection(vars(fake))):
            raise CaptureError(f"the function gives a tensor the attribute {new[0]}")

    def _contiguous(self, made: Capture) -> list[int]:
        shared = {leaf.base for leaf in made.outcome.leaves if isinstance(leaf, View)}
        return [
            place
            for place, (fake, value) in enumerate(zip(self._fakes, self._values, strict=True))
            if self.recording.contents(fake).root in self._stand_ins.taken_as_contiguous
            and (place in shared or place in made.overwritten or value in made.updates)
        ]

    def _backward(self, results: dict[Value, torch.Tensor]) -> Backward | None:
        outputs = {value: tensor for value, tensor in results.items() if tensor.grad_fn}
        if not outputs:
            return None
        contents = [self.recording.contents(fake).root for fake in self._fakes]
        held = [own.value for own in contents]
        before = [(write, list(map(id, values))) for write, values in self._snapshot.writes()]
        with self._stand_ins, self._tracer.following():
            backward = record_backward(self.recording, self._leaves, outputs, self._is_canonical)
        for write, values in self._snapshot.writes():
            if (write, list(map(id, values))) not in before:
                raise CaptureError(f"the function's backward changes {write.table.path}")
        if any(own.value is not value for own, value in zip(contents, held, strict=True)):
            raise CaptureError(
                "the function's backward updates a tensor, as a checkpoint does when it runs a "
                "batch norm again; parallelize's recompute= updates it only once"
            )
        return backward

    def _leaves(self) -> Leaves:
        self._tracer.unfollowed(self._note_lifted)
        fakes = zip(self._values, (self._inputs.leaves[id(x)] for x in self._fakes), strict=True)
        return Leaves(list(fakes), [(value, x) for x, value in self.recording.lifted_inputs])

    def _lifted(self) -> list[int | torch.Tensor]:
        lifted, numbers = self._real[self._argument_count :], self._snapshot.numbers
        # Constants are made on the CPU.
        if gpu := next((x.device for x in self._real if x.is_cuda), None):
            lifted = [uploaded(x, gpu) if id(x) in self.recording.constants else x for x in lifted]
        return [numbers.get(id(tensor), tensor) for tensor in lifted]

    @contextmanager
    def _modes(self, masks: Masks) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(RECORDING.reset, RECORDING.set(self.recording))
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(unrolled_recurrence())
            stack.enter_context(recorded_checkpoints())
            modes = (self._inputs.mode, self.recording, WholeAttention(masks))
            for context in (enable_python_dispatcher(), *modes):
                stack.enter_context(context)
            stack.callback(torch.clear_autocast_cache)  # it would keep fake tensors
            torch.clear_autocast_cache()
            yield


def _put_in_order(made: Capture) -> None:
    """The backward is in order already, but for what a checkpoint has run again."""
    later: list[Node] = []
    if (backward := made.backward) is not None:
        own = (node for node in backward.nodes if not node.source.endswith(RECOMPUTED))
        ends = [*(x for node in own for x in node.results if x), *backward.gradients.values()]
        backward.nodes = later = ordered(backward.nodes, ends)
    read = (at.value for at in made.breaks)
    made.nodes = ordered(made.nodes, [*read, *made.ends, *operands_of(later)])


@contextmanager
def _as_compiling() -> Iterator[None]:
    """Libraries skip their checks of data when torch says that it is compiling.

    A `checkpoint` around the call would count what the capture saves, and miss it on a rerun.
    """
    has_grad = torch.is_grad_enabled()
    with (
        compiling_flag_set(),
        without_saved_tensors_hooks(),
        torch.inference_mode(False),
        torch.set_grad_enabled(has_grad),
    ):
        yield
