"""`compile` and `constrain`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from shardfuse.errors import OptionError, ShardfuseError
from shardfuse.frontend.pytorch.api.autograd import run
from shardfuse.frontend.pytorch.api.kinds import Kind, as_plain, kind_for
from shardfuse.frontend.pytorch.api.op_by_op import (
    as_if_compiled,
    hazard_in_context,
    plan_of_op_by_op,
    tell_other_ranks,
    warn_of_op_by_op,
)
from shardfuse.frontend.pytorch.api.repeat import repeater
from shardfuse.frontend.pytorch.compiler.call import PreparedCall
from shardfuse.frontend.pytorch.compiler.captured import Uncaptured
from shardfuse.frontend.pytorch.compiler.function import Function
from shardfuse.frontend.pytorch.compiler.subgraphs import RUNNER, Checker, Explainer, Runner
from shardfuse.frontend.pytorch.graph.nodes import RECORDING, CaptureError
from shardfuse.frontend.pytorch.graph.trees import Flattener
from shardfuse.frontend.pytorch.specs import P, checked_spec
from shardfuse.frontend.pytorch.tensor.per_rank import PerRank
from shardfuse.ir.mesh import DeviceMesh
from shardfuse.launch.communicator import STAND_IN
from shardfuse.limits import MAX_CHUNKS, check_limit
from shardfuse.multidevice.diagnostics.explain import Plan
from shardfuse.multidevice.execution.agreement import OrderError
from shardfuse.multidevice.execution.dry_run import DryRun
from shardfuse.multidevice.plan_options import AUTO, ONE_F_ONE_B, RING, SCHEDULES, PlanOptions
from shardfuse.runtime.torch_private import tree_leaves
from shardfuse.runtime.torch_types import DATA_TYPES


class Compiled:
    """A function that is captured at its first call, and then runs as a sharded, fused program."""

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        out_specs: Any = None,
        overlap: str | int = "auto",
        microbatches: int = 1,
        schedule: str = ONE_F_ONE_B,
        partial_dtype: torch.dtype = torch.float32,
        cuda_graph: bool = False,
        fullgraph: bool = False,
    ) -> None:
        if not callable(function):
            raise TypeError(f"compile takes a function or a module, not {function!r}")
        for name, flag in (("cuda_graph", cuda_graph), ("fullgraph", fullgraph)):
            if not isinstance(flag, int):
                raise OptionError(f"{name} is {flag!r}; give True or False")
        plan_options = _plan_options(overlap, microbatches, schedule, partial_dtype)
        self._plan_options = plan_options = replace(plan_options, cuda_graph=bool(cuda_graph))
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__ = function
        self._functions = PerRank(
            functools.partial(Function, function, out_specs, plan_options, may_break=not fullgraph)
        )
        self._out_specs, self._is_fullgraph = out_specs, fullgraph

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        if RECORDING.get() is not None:  # part of another compiled function
            return self.__wrapped__(*arguments, **named)
        function = self._function()
        repeat = function.repeat
        try:
            if repeat is not None and not named and (result := repeat(arguments)) is not None:
                return result
            return self._call(function, arguments, named)
        except OrderError:
            function.use_canonical_order()
        return self._call(function, arguments, named)

    def _call(self, function: Function, arguments: Sequence[Any], named: Any) -> Any:
        call, kind = self._prepare(arguments, named, RUNNER)
        if isinstance(call, Uncaptured):
            return self._run_op_by_op(call, kind, arguments, named)
        result = run(call, kind)
        if isinstance(job := STAND_IN.get(), DryRun):
            job.show_call_once(call.prepared.variant, call.explain)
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
        call, _ = self._prepare(arguments, named, explainer := Explainer())
        if isinstance(call, Uncaptured):
            if self._is_fullgraph or not isinstance(call.error, CaptureError):
                raise call.error
            return plan_of_op_by_op(call.error)
        return call.explain()._after(explainer.plans)

    def check(self, /, *arguments: Any, **named: Any) -> None:
        """Runs sharded and on one device, and raises at the first value that differs."""
        try:
            return self._check(arguments, named)
        except OrderError:
            self._function().use_canonical_order()
        return self._check(arguments, named)

    def _check(self, arguments: Sequence[Any], named: Any) -> None:
        with torch.no_grad():
            call, _ = self._prepare(arguments, named, Checker())
            if isinstance(call, Uncaptured):
                raise call.error
            call.check()

    def _function(self) -> Function:
        return self._functions.own()

    def _kind_for(self, arguments: Flattener) -> Kind:
        return kind_for(arguments, self._out_specs is not None)

    def _as_call(self, call: PreparedCall) -> PreparedCall:
        return call

    def _call_itself(self, call: Callable[[], Any]) -> Any:
        return call()

    def _tell_other_ranks(self, error: Exception, uncaptured: Uncaptured, given: Any) -> None:
        tell_other_ranks(error, [*tree_leaves(given), *uncaptured.guard.objects])

    def _prepare(
        self, arguments: Sequence[Any], named: Any, runner: Runner
    ) -> tuple[PreparedCall | Uncaptured, Kind]:
        flattener = Flattener()
        structure = flattener.flatten((arguments, named))
        kind, call = self._kind_for(flattener), None
        if (hazard := hazard_in_context()) is None:
            call = self._function().prepare(flattener, structure, kind is as_plain, runner)
            if isinstance(call, PreparedCall):
                hazard = (call := self._as_call(call)).hazard()
        if hazard is not None or call is None:
            call = Uncaptured(None, CaptureError(f"the function {hazard}"))
        return call, kind

    def _run_op_by_op(
        self, uncaptured: Uncaptured, kind: Kind, arguments: Sequence[Any], named: Any
    ) -> Any:
        try:
            if self._is_fullgraph:
                raise uncaptured.error
            result = self._call_itself(functools.partial(self.__wrapped__, *arguments, **named))
        except Exception as error:
            # What stopped the capture was a fault of the call's, and other ranks may not have it.
            is_own_fault = not any(isinstance(x, ShardfuseError) for x in (error, uncaptured.error))
            if self._is_fullgraph or is_own_fault:
                self._tell_other_ranks(error, uncaptured, (arguments, named))
            raise
        function = self._function()
        function.keep(uncaptured)
        if not function.has_run_op_by_op:
            function.has_run_op_by_op = True
            warn_of_op_by_op(uncaptured.error)
        return as_if_compiled(result, (arguments, named), kind, self._out_specs)


def _plan_options(
    overlap: str | int, microbatches: int, schedule: str, partial_dtype: torch.dtype
) -> PlanOptions:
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
    if (order := str(schedule).strip().lower().replace("-", "_")) not in SCHEDULES:
        raise OptionError(f"schedule is {schedule!r}; give {' or '.join(map(repr, SCHEDULES))}")
    return PlanOptions(
        chosen,
        microbatches=operator.index(microbatches),
        schedule=order,
        partial_dtype=DATA_TYPES[partial_dtype],
    )


class _Method:
    def __init__(self, compiled: Compiled, instance: object) -> None:
        self.__wrapped__ = functools.partial(compiled, instance)
        self.explain = functools.partial(compiled.explain, instance)
        self.check = functools.partial(compiled.check, instance)

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        return self.__wrapped__(*arguments, **named)


def compile(
    fn: Callable[..., Any] | None = None,
    *,
    out_specs: Any = None,
    overlap: str | int = "auto",
    microbatches: int = 1,
    schedule: str = ONE_F_ONE_B,
    partial_dtype: torch.dtype = torch.float32,
    cuda_graph: bool = False,
    fullgraph: bool = False,
) -> Any:
    """Also a decorator, with or without arguments.

    `out_specs` is one P for every result, or a pytree like the result's, where None leaves one as
    it was propagated. With `fullgraph`, a function whose graph would break, or that
    would run op by op, is refused.
    """
    options = {
        "out_specs": out_specs,
        "overlap": overlap,
        "microbatches": microbatches,
        "schedule": schedule,
        "partial_dtype": partial_dtype,
        "cuda_graph": cuda_graph,
        "fullgraph": fullgraph,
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
