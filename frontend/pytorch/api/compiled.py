"""`compile` and `constrain`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from shardfuse.errors import OptionError
from shardfuse.frontend.checking import check_every_value
from shardfuse.frontend.pytorch.api.repeat import repeater
from shardfuse.frontend.pytorch.compiler.function import Function, PreparedCall
from shardfuse.frontend.pytorch.graph.nodes import RECORDING, Value
from shardfuse.frontend.pytorch.graph.trees import Flattener
from shardfuse.frontend.pytorch.placed import Placed, is_dtensor, placed
from shardfuse.frontend.pytorch.specs import P, checked_spec
from shardfuse.frontend.pytorch.tensor.moves import as_dtensor, remember_mesh
from shardfuse.frontend.pytorch.tensor.per_rank import PerRank, in_callers_context, note_caller
from shardfuse.frontend.pytorch.tensor.sharded_tensor import ShardedTensor, wrap
from shardfuse.ir.mesh import DeviceMesh
from shardfuse.limits import MAX_CHUNKS, check_limit
from shardfuse.multidevice.diagnostics.explain import Plan
from shardfuse.multidevice.plan_options import AUTO, RING, PlanOptions
from shardfuse.runtime.torch_types import DATA_TYPES

# Makes what the user gets from a rank's part.
Kind = Callable[[Placed], torch.Tensor]


class Compiled:
    """A function that is captured at its first call, and then runs as a sharded, fused program."""

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        out_specs: Any = None,
        overlap: str | int = "auto",
        microbatches: int = 1,
        partial_dtype: torch.dtype = torch.float32,
        cuda_graph: bool = False,
    ) -> None:
        if not callable(function):
            raise TypeError(f"compile takes a function or a module, not {function!r}")
        if not isinstance(cuda_graph, int):
            raise OptionError(f"cuda_graph is {cuda_graph!r}; give True or False")
        plan_options = _plan_options(overlap, microbatches, partial_dtype)
        plan_options = replace(plan_options, cuda_graph=bool(cuda_graph))
        functools.update_wrapper(self, function, updated=())
        self._original = function
        self._functions = PerRank(functools.partial(Function, function, out_specs, plan_options))
        self._has_out_specs = out_specs is not None

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        if RECORDING.get() is not None:  # part of another compiled function
            return self._original(*arguments, **named)
        function = self._functions.own()
        repeat = function.repeat
        if repeat is not None and not named and (result := repeat(arguments)) is not None:
            return result
        call, kind = self._prepare(arguments, named)
        result = self._run(call, kind)
        # Only a call that comes twice running is worth it.
        if call.prepared is function.latest and not named:
            function.repeat = repeater(call, arguments, kind)
        function.latest = call.prepared
        return result

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a method's decorator."""
        return self if instance is None else _Method(self, instance)

    def explain(self, /, *arguments: Any, **named: Any) -> Plan:
        """What this call would do on this rank. It runs nothing, so meta tensors will do."""
        return self._explain(self._prepare(arguments, named)[0])

    def check(self, /, *arguments: Any, **named: Any) -> None:
        """Runs sharded and on one device, and raises at the first value that differs."""
        with torch.no_grad():
            self._check(self._prepare(arguments, named)[0])

    def _prepare(
        self, arguments: Sequence[Any], named: Any, state: int = 0
    ) -> tuple[PreparedCall, Kind]:
        """The first `state` leaves are a module's. They and objects' do not choose the kind."""
        flattener = Flattener()
        structure = flattener.flatten((arguments, named))
        kind: Kind = _sharded if self._has_out_specs else _plain
        for place, leaf in enumerate(flattener.leaves[state:], state):
            if isinstance(leaf, ShardedTensor):
                kind = _sharded if kind is _plain and place not in flattener.inner else kind
            elif type(leaf) is not torch.Tensor and is_dtensor(leaf):
                remember_mesh(leaf.device_mesh)
                kind = as_dtensor
        function = self._functions.own()
        return function.prepare(flattener, structure, state, whole=kind is _plain), kind

    @staticmethod
    def _run(call: PreparedCall, kind: Kind) -> Any:
        if call.prepared.variant.capture.backward is None:
            return call.result(_results(call, kind, call.run()))
        return call.result(_Differentiated.apply(call, kind, *call.tensors))

    @staticmethod
    def _explain(call: PreparedCall) -> Plan:
        return call.prepared.variant.forward.explain(call.locals(), call.prepared.invocation)

    @staticmethod
    def _check(call: PreparedCall) -> None:
        program, invocation = call.prepared.variant.forward, call.prepared.invocation
        check_every_value(
            program.fusion, program.inputs(call.locals(), invocation), invocation.known
        )


def _plan_options(overlap: str | int, microbatches: int, partial_dtype: torch.dtype) -> PlanOptions:
    named = AUTO if overlap is True else str(overlap).strip().lower()
    if named not in (AUTO, RING) and not (isinstance(overlap, int) and overlap >= 0):
        raise OptionError(
            f"overlap is {overlap!r}; give 'auto', 'ring', False or a number of chunks"
        )
    if operator.index(microbatches) < 1:
        raise OptionError(f"microbatches is {microbatches}; give 1 or more")
    chosen = named if named in (AUTO, RING) else max(int(overlap), 1)
    for option, count in (("overlap", chosen), ("microbatches", microbatches)):
        if isinstance(count, int):
            check_limit(option, count, MAX_CHUNKS, "chunks", "ask for fewer")
    if partial_dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise OptionError(
            f"partial_dtype is {partial_dtype!r}; give torch.float32, torch.bfloat16 or "
            "torch.float16"
        )
    return PlanOptions(chosen, None, operator.index(microbatches), DATA_TYPES[partial_dtype])


class _Method:
    def __init__(self, compiled: Compiled, instance: object) -> None:
        self._call = functools.partial(compiled, instance)
        self.explain = functools.partial(compiled.explain, instance)
        self.check = functools.partial(compiled.check, instance)

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        return self._call(*arguments, **named)


def compile(
    fn: Callable[..., Any] | None = None,
    *,
    out_specs: Any = None,
    overlap: str | int = "auto",
    microbatches: int = 1,
    partial_dtype: torch.dtype = torch.float32,
    cuda_graph: bool = False,
) -> Any:
    """Also a decorator, with or without arguments.

    `out_specs` is one P for every result, or a pytree like the result's, where None leaves one as
    it was propagated.
    """
    options = {
        "out_specs": out_specs,
        "overlap": overlap,
        "microbatches": microbatches,
        "partial_dtype": partial_dtype,
        "cuda_graph": cuda_graph,
    }
    return functools.partial(Compiled, **options) if fn is None else Compiled(fn, **options)


def constrain(x: torch.Tensor, spec: P, mesh: DeviceMesh | None = None) -> torch.Tensor:
    """Inside a compiled function, fixes a value's sharding. Outside one, it returns `x`."""
    checked_spec(spec)
    return x if RECORDING.get() is None else _Constrain.apply(x, spec, mesh)


class _Constrain(torch.autograd.Function):
    @staticmethod
    def forward(*arguments: Any) -> Any:
        placed = arguments[0].detach()
        RECORDING.get().define("constrain", arguments, {}, [placed])
        return placed

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(context: Any, *gradient: Any) -> Any:
        return *gradient, None, None


def _plain(tensor: Placed) -> torch.Tensor:
    """State inside an object, such as a KV cache, stays in its shards."""
    where = tensor.distribution
    return tensor.local if where is None or where.is_everywhere() else wrap(tensor)


def _sharded(tensor: Placed) -> torch.Tensor:
    return tensor.local if tensor.distribution is None else wrap(tensor)


def _results(call: PreparedCall, kind: Kind, outputs: Sequence[Placed]) -> list[torch.Tensor]:
    return list(map(kind, outputs[: len(call.prepared.variant.results)]))


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: PreparedCall, kind: Kind, *inputs: torch.Tensor) -> Any:
        variant, outputs = call.prepared.variant, call.run()
        assert variant.capture.backward is not None
        held, count = call.locals(), len(variant.results)
        context.save_for_backward(
            *(held[n] for n in variant.kept), *(x.local for x in outputs[count:])
        )
        context.set_materialize_grads(False)
        note_caller(context)
        context.prepared = call.prepared
        context.kinds = [as_dtensor if is_dtensor(x) else _sharded for x in inputs]
        results = _results(call, kind, [x._replace(local=x.local.detach()) for x in outputs])
        pairs: zip[tuple[Value, torch.Tensor]] = zip(variant.results, results, strict=True)
        tangents = variant.capture.backward.tangents
        context.mark_non_differentiable(*(x for value, x in pairs if value not in tangents))
        return tuple(results)

    @staticmethod
    @in_callers_context
    @once_differentiable
    def backward(context: Any, *arriving: torch.Tensor | None) -> Any:
        prepared, tangents = context.prepared, [None if x is None else placed(x) for x in arriving]
        found = {}
        if any(tangent is not None for tangent in tangents):
            found = prepared.variant.gradients(
                prepared.invocation, prepared.numbers, context.saved_tensors, tangents
            )
        kinds = enumerate(context.kinds)
        return None, None, *(kind(found[n]) if n in found else None for n, kind in kinds)
