"""Runs a function once on fake tensors, and its backward too, and keeps what it did."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from shardfuse.frontend.pytorch.capture.attention import WholeAttention
from shardfuse.frontend.pytorch.capture.flat_linear import FlatLinear
from shardfuse.frontend.pytorch.capture.masks import Masks
from shardfuse.frontend.pytorch.capture.recording import Recording
from shardfuse.frontend.pytorch.capture.recurrent import unrolled_recurrence
from shardfuse.frontend.pytorch.graph.assumptions import Assumption
from shardfuse.frontend.pytorch.graph.nodes import (
    RECORDING,
    CaptureError,
    Given,
    Node,
    Value,
)
from shardfuse.frontend.pytorch.graph.symbols import Symbols
from shardfuse.frontend.pytorch.graph.trees import Flattener, Structure, rebuild
from shardfuse.frontend.pytorch.placed import placed
from shardfuse.frontend.pytorch.torch_private import (
    FakeTensorMode,
    compiling_flag_set,
    enable_python_dispatcher,
)
from shardfuse.ir.tiling import ways
from shardfuse.progress import progress
from shardfuse.runtime.cuda.uploads import uploaded
from shardfuse.runtime.torch_private import FakeTensor
from shardfuse.stack import calling_line

# torch keeps some of a capture's state for the whole process.
_ONE_AT_A_TIME = threading.RLock()


@dataclass
class Backward:
    nodes: Sequence[Node] = ()
    # For each result that has a gradient, the value that it arrives in.
    tangents: dict[Value, Value] = field(default_factory=dict)
    gradients: dict[Value, Value] = field(default_factory=dict)  # by input
    # Why there is none. That only matters if it is asked for.
    failure: Exception | None = None


@dataclass
class Capture:
    symbols: Symbols
    nodes: Sequence[Node]
    # The distinct tensor arguments, then the tensors that the function closes over.
    inputs: list[Value]
    lifted_inputs: list[torch.Tensor]
    updates: dict[Value, Value]
    # The result, then the attributes of each object among the arguments that it changed.
    structure: Structure
    changed: dict[int, Structure]
    leaves: list[Any]  # each a Value, a Given or a number, perhaps symbolic
    inner: set[int]
    backward: Backward | None
    modes: dict[torch.nn.Module, bool]  # whether each module that it called was training
    source: str
    data: list[Value]  # the arguments that are neither parameters nor have gradients
    assumptions: list[Assumption]


def capture(
    function: Callable[..., Any],
    structure: Structure,
    leaves: Sequence[Any],
    varying: Sequence[Any],
) -> Capture:
    """`structure` is that of (args, kwargs). `varying` says, for each leaf, what may change.

    That is a bool for a float, and for a tensor one for each axis.
    """
    symbols, source = Symbols(), calling_line()
    mode = FakeTensorMode(shape_env=symbols.environment, allow_non_fake_inputs=True)

    def stand_in(tensor: torch.Tensor, is_dynamic: Sequence[bool] = ()) -> torch.Tensor:
        local, shape, distribution = placed(tensor)
        sizes = list(shape)
        for axis in (axis for axis, varies in enumerate(is_dynamic) if varies):
            ranks = ways(distribution.layout.axes[axis]) if distribution else 1
            sizes[axis] = symbols.size(shape[axis], ranks)
        device = torch.device("cpu") if local.is_meta else local.device
        with mode:
            return torch.empty(sizes, dtype=tensor.dtype, device=device)

    with _ONE_AT_A_TIME, progress("capturing"), _as_compiling() as modes:
        recording, fakes, stand_ins = Recording(stand_in), {}, []
        for leaf, varies in zip(leaves, varying, strict=True):
            if not isinstance(leaf, torch.Tensor):
                stand_ins.append(symbols.number(leaf) if varies else leaf)
                continue
            if id(leaf) not in fakes:
                fakes[id(leaf)] = stand_in(leaf, varies).requires_grad_(leaf.requires_grad)
            stand_ins.append(fakes[id(leaf)])
        given = list(fakes.values())
        inputs = list(map(recording.add_input, given))
        may_vary = {id(x) for x, varies in zip(leaves, varying, strict=True) if varies}
        pairs = zip(inputs, fakes.items(), strict=True)
        data = [value for value, (key, x) in pairs if key in may_vary and not x.requires_grad]
        objects: list[object] = []
        arguments, named = rebuild(structure, iter(stand_ins), objects)
        real = {id(x): x for x in leaves if isinstance(x, torch.Tensor)}.values()
        by_input = dict(zip(inputs, enumerate(real), strict=True))
        masks = Masks(recording.nodes, by_input, symbols.is_true)
        with _recording(mode, recording, masks):
            returned, changed, results = _call(function, arguments, named, objects)
            made = [_result_leaf(leaf, stand_ins, recording) for leaf in results.leaves]
            given += [tensor for tensor, _ in recording.lifted_inputs]
            inputs += [value for _, value in recording.lifted_inputs]
            _refuse_left_gradients(given, source)
            ends = zip(inputs, map(recording.value, given), strict=True)
            updates = {start: end for start, end in ends if start is not end}
            forward = list(recording.nodes)
            backward = _backward(recording, dict(zip(inputs, given, strict=True)), made, results)
            inputs += [value for _, value in recording.lifted_inputs[len(inputs) - len(fakes) :]]
        values = (value for node in recording.nodes for value in node.results if value)
        symbols.settle(size for value in values for size in value.shape)
    lifted = [tensor for tensor, _ in recording.lifted_inputs]
    held = (placed(x).local for x in (*real, *lifted))
    if gpu := next((x.device for x in held if x.is_cuda), None):  # constants are made on the CPU
        lifted = [uploaded(x, gpu) if id(x) in recording.constants else x for x in lifted]
    return Capture(
        symbols, forward, inputs, lifted, updates, returned, changed, made, results.inner, backward,
        modes, source, data, list(masks.assumptions),
    )  # fmt: skip


def _call(
    function: Callable[..., Any], arguments: Sequence[Any], named: Any, objects: list[object]
) -> tuple[Structure, dict[int, Structure], Flattener]:
    def state(holder: object) -> tuple[Structure, list[Any]]:
        flattener = Flattener(objects)
        return flattener.attributes(holder), flattener.leaves

    before = list(map(state, objects))
    results = Flattener(objects)
    returned, changed = results.flatten(function(*arguments, **named)), {}
    for number, (holder, (old, old_leaves)) in enumerate(zip(objects, before, strict=True)):
        new, new_leaves = state(holder)
        if new != old or list(map(id, new_leaves)) != list(map(id, old_leaves)):
            changed[number] = results.attributes(holder)
    return returned, changed, results


def _result_leaf(leaf: Any, stand_ins: Sequence[Any], recording: Recording) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    same = (Given(place) for place, argument in enumerate(stand_ins) if argument is leaf)
    # A copy of its own, as two results may have one value and different gradients.
    return next(same, None) or recording.value(recording.fake(leaf).detach())


def _backward(
    recording: Recording, inputs: dict[Value, torch.Tensor], made: Sequence[Any], results: Flattener
) -> Backward | None:
    pairs = zip(made, results.leaves, strict=True)
    outputs = {v: tensor for v, tensor in pairs if isinstance(v, Value) and tensor.requires_grad}
    leaves = {value: tensor for value, tensor in inputs.items() if tensor.requires_grad}
    if not outputs or not leaves or not torch.is_grad_enabled():
        return None
    tangents = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in outputs.values()]
    backward = Backward(
        tangents=dict(zip(outputs, map(recording.add_input, tangents), strict=True))
    )
    start = len(recording.nodes)
    try:
        with torch.autocast(tangents[0].device.type, enabled=False):
            ends, starts = list(outputs.values()), list(leaves.values())
            gradients = torch.autograd.grad(ends, starts, tangents, allow_unused=True)
    except RuntimeError as error:
        backward.failure = error.with_traceback(None)
        return backward
    for value, gradient in zip(leaves, gradients, strict=True):
        if gradient is not None:
            backward.gradients[value] = recording.value(gradient.detach())
    backward.nodes = recording.nodes[start:]
    return backward


def _refuse_left_gradients(inputs: Sequence[torch.Tensor], source: str) -> None:
    left = [x for x in inputs if x.is_leaf and isinstance(x.grad, FakeTensor)]
    for tensor in left:
        tensor.grad = None
    if left:
        raise CaptureError(
            f"the function called at {source} leaves gradients in .grad; inside a compiled "
            "function use torch.autograd.grad, or call backward on its result"
        )


@contextmanager
def _recording(mode: FakeTensorMode, recording: Recording, masks: Masks) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(RECORDING.reset, RECORDING.set(recording))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(unrolled_recurrence())
        modes = (mode, recording, FlatLinear(), WholeAttention(masks))
        for context in (enable_python_dispatcher(), *modes):
            stack.enter_context(context)
        stack.callback(torch.clear_autocast_cache)  # it would keep fake tensors
        torch.clear_autocast_cache()
        yield


@contextmanager
def _as_compiling() -> Iterator[dict[torch.nn.Module, bool]]:
    """Libraries skip their checks of data when torch says that it is compiling."""
    modes: dict[torch.nn.Module, bool] = {}
    thread, has_grad = threading.get_ident(), torch.is_grad_enabled()

    def note(module: torch.nn.Module, arguments: object) -> None:
        if threading.get_ident() == thread:
            modes.setdefault(module, module.training)

    with (
        compiling_flag_set(),
        register_module_forward_pre_hook(note),
        torch.inference_mode(False),
        torch.set_grad_enabled(has_grad),
    ):
        yield modes
