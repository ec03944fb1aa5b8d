"""The forward of a module that was parallelized with `data_parallel=`."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import nn

from shardfuse.errors import InputError, OptionError
from shardfuse.frontend.pytorch.api.adoption import adopt
from shardfuse.frontend.pytorch.api.forward import Forward
from shardfuse.frontend.pytorch.api.kinds import Kind, as_plain
from shardfuse.frontend.pytorch.compiler.call import PreparedCall
from shardfuse.frontend.pytorch.compiler.captured import Uncaptured
from shardfuse.frontend.pytorch.compiler.function import Function
from shardfuse.frontend.pytorch.compiler.subgraphs import Runner
from shardfuse.frontend.pytorch.data_parallel.calls import ReplicaCall, ReplicaFunction
from shardfuse.frontend.pytorch.data_parallel.model import Model, State, has_stored
from shardfuse.frontend.pytorch.data_parallel.uncaptured import run_uncaptured
from shardfuse.frontend.pytorch.graph.nodes import RECORDING, CaptureError
from shardfuse.frontend.pytorch.graph.trees import Flattener
from shardfuse.frontend.pytorch.placed import distribution_of
from shardfuse.frontend.pytorch.tensor.per_rank import PerRank
from shardfuse.ir.mesh import DeviceMesh

_SERIALS = PerRank(partial(itertools.count, 1))
# A wrapper and the module inside it may share a model. The outer call then stands for both.
_RUNNING: ContextVar[Model | None] = ContextVar("running", default=None)


def new_model(meshes: Sequence[DeviceMesh], gradient_dtype: torch.dtype | None) -> Model:
    """Every rank makes the same ones, in the same order."""
    return Model(meshes, str(next(_SERIALS.own())), gradient_dtype)


def model_in(module: nn.Module) -> Model | None:
    """That of its first data-parallel part. A library may have wrapped that part's `forward`."""
    methods = (vars(each).get("explain") for each in module.modules())
    forwards = (getattr(method, "__self__", None) for method in methods)
    return next((x.model for x in forwards if isinstance(x, DataParallelForward)), None)


class DataParallelForward(Forward):
    """`model.replica` says which replica this rank is in, and how many there are."""

    def __init__(
        self, module: nn.Module, own_forward: Any, model: Model, in_specs: Any, options: Any
    ) -> None:
        if options.get("out_specs") is not None:
            raise OptionError("under data_parallel, results are plain tensors; drop out_specs")
        super().__init__(module, own_forward, model.meshes[0], in_specs, options)
        self.model, self._module = model, module
        self._own = ReplicaFunction(self.__wrapped__, self._plan_options, model)
        self._has_stored: bool | None = None

    def install(self) -> None:
        super().install()
        vars(self._module).update(no_sync=self.model.no_sync)

    def _copy(self, memo: dict[int, Any]) -> Forward:
        module, own_forward, _, *rest = self._made_from
        return DataParallelForward(*copy.deepcopy((module, own_forward, self.model), memo), *rest)

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        if _RUNNING.get() is self.model:
            return self.__wrapped__(*arguments, **named)
        if RECORDING.get() is not None:
            raise CaptureError(
                "the function calls a data-parallel module, which compiles by itself"
            )
        if torch.is_grad_enabled():
            self._adopt_new_parameters()
        return super().__call__(*arguments, **named)

    def _function(self) -> Function:
        return self._own

    def _state(self) -> State:
        """Each tensor under its first name."""
        return dict([*self._module.named_parameters(), *self._module.named_buffers()])

    def _adopt_new_parameters(self) -> None:
        parameters = self._module.named_parameters()
        if new := {name: x for name, x in parameters if x.requires_grad and not distribution_of(x)}:
            adopt(new, self.model.meshes)

    @contextmanager
    def _running(self) -> Iterator[None]:
        token = _RUNNING.set(self.model)
        try:
            yield
        finally:
            _RUNNING.reset(token)

    def _prepare(
        self, arguments: Sequence[Any], named: Any, runner: Runner
    ) -> tuple[PreparedCall | Uncaptured, Kind]:
        with self._running():
            return super()._prepare(arguments, named, runner)

    def _kind_for(self, arguments: Flattener) -> Kind:
        if any(isinstance(x, torch.Tensor) and distribution_of(x) for x in arguments.leaves):
            raise InputError(
                "under data_parallel, each rank passes its own batch as plain tensors, and this "
                "call has a sharded one; pass its .local, or its .full()"
            )
        return as_plain

    def _as_call(self, call: PreparedCall) -> PreparedCall:
        if self._has_stored is None:
            self._has_stored = has_stored(self._state())
        return ReplicaCall(
            **vars(call), model=self.model, read_state=self._state, has_stored=self._has_stored
        )

    def _call_itself(self, call: Callable[[], Any]) -> Any:
        with self._running():
            return run_uncaptured(self.model, self._module, self._state(), call)

    def _tell_other_ranks(self, error: Exception, uncaptured: Uncaptured, given: Any) -> None:
        """Other replicas may be past this call, and the replica's own ranks all have the error."""
