"""What a data-parallel model keeps between calls, and how it ends a backward pass."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from shardfuse.cache import Cache
from shardfuse.errors import InputError, OptionError
from shardfuse.frontend.pytorch.data_parallel.replica import Replica
from shardfuse.frontend.pytorch.data_parallel.traffic import Held, Pass, Traffic, Wanted
from shardfuse.frontend.pytorch.placed import Placed, distribution_of, placed
from shardfuse.frontend.pytorch.tensor.replicas import is_stored
from shardfuse.frontend.pytorch.tensor.sharded_tensor import deferred, wrap
from shardfuse.frontend.pytorch.torch_private import (
    current_backward_pass,
    is_accumulating_gradients,
    will_run_in_this_backward,
)
from shardfuse.ir.mesh import DeviceMesh
from shardfuse.multidevice.execution import replicas
from shardfuse.multidevice.execution.agreement import Agreement, agreement_on, lists_if_unlike

State = Mapping[str, torch.Tensor]
# Runs a program with this Courier, which gives it this replica's gradients.
Differentiate = Callable[[Traffic], None]
_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


class Model:
    """`name` is the same on every rank, and no other model has it."""

    def __init__(
        self, meshes: Sequence[DeviceMesh], name: str, gradient_dtype: torch.dtype | None
    ) -> None:
        if gradient_dtype is not None and gradient_dtype not in _FLOATS:
            raise OptionError(
                f"gradient_dtype is {gradient_dtype!r}; give None or a float type, such as "
                "torch.bfloat16"
            )
        self.meshes, self.name, self.gradient_dtype = meshes, name, gradient_dtype
        self.replica = Replica(meshes, name)
        self._syncs, self._copies = True, 0
        # The autograd nodes of its calls, each with the backward pass that last ran it.
        self._nodes: weakref.WeakKeyDictionary[Any, int | None] = weakref.WeakKeyDictionary()
        self._agreements: Cache[Any, Agreement] = Cache(8)

    def __deepcopy__(self, memo: object) -> Model:
        self._copies += 1
        return Model(self.meshes, f"{self.name}.{self._copies}", self.gradient_dtype)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes inside only add up this replica's gradients. The next one averages."""
        before, self._syncs = self._syncs, False
        try:
            yield
        finally:
            self._syncs = before

    def forward(self, state: State, name_of: Callable[[Any], str], updated: Sequence[str]) -> Pass:
        for name in updated:
            if isinstance(state[name], torch.nn.Parameter) or _is_stored(state[name]):
                raise InputError(
                    f"the forward updates {name} in place, and each replica would do so "
                    "differently; update it outside the forward, or make it a replicated buffer"
                )
        is_shared = bool(updated) or has_stored(state)
        meet = self._meeting("a forward pass") if is_shared else None
        return Pass(
            self.replica, state, name_of, meet, updated=updated, averages=True,
            gradient_dtype=self.gradient_dtype, is_forward=True,
        )  # fmt: skip

    def is_scaled_alike(self, scale: float | None) -> bool:
        """Whether every replica's backward starts from its loss alone, with this same gradient."""
        self._meeting(purpose := "comparing the gradients of the replicas' losses")()
        unlike = lists_if_unlike(self.replica.job, purpose, self.replica.stage, [scale])
        return unlike is None and scale is not None

    def backward(self, state: State, name_of: Callable[[Any], str], averages: bool) -> Pass:
        if averages:
            meet: Any = self._meeting("a backward pass", state)
        else:
            meet = self._meeting("a backward pass under no_sync") if has_stored(state) else None
        dtype = self.gradient_dtype
        return Pass(self.replica, state, name_of, meet, averages=averages, gradient_dtype=dtype)

    @property
    def syncs(self) -> bool:
        return self._syncs

    def expect_backward(self, node: Any) -> None:
        self._nodes[node] = None

    def gradients(
        self,
        node: Any,
        state: State,
        name_of: Callable[[Any], str],
        casts: dict[Wanted, torch.Tensor],
        inputs: Collection[str],
        differentiate: Differentiate,
    ) -> dict[str, Placed]:
        """In the backward of `node`. Returns the gradients of its `inputs` that are now averaged.

        Those that are not yet, and those of other parameters, go straight to `.grad`.
        """
        self._nodes[node] = current_backward_pass()
        accumulates = is_accumulating_gradients()
        averages = not accumulates or (self._syncs and (has_stored(state) or self._is_last()))
        of = self.backward(state, name_of, averages)
        of.casts = casts
        if accumulates:
            of.unaveraged = {name: x.take() for name, x in _unaveraged(state).items()}
        traffic = Traffic(of)
        try:
            differentiate(traffic)
        finally:
            for name, own in of.unaveraged.items() if accumulates else ():
                _Unaveraged(self, name, weakref.ref(state[name]), own, state[name].grad).install()
        found = {name: _placed_like(state[name], x) for name, x in traffic.averages.items()}
        for name in found.keys() - inputs if accumulates else ():
            parameter, gradient = state[name], wrap(found[name])
            parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
        return {name: gradient for name, gradient in found.items() if name in inputs}

    def average(self, name: str, parameter: torch.Tensor, own: torch.Tensor | None) -> Placed:
        """For a `.grad` that is read before any backward has averaged it."""
        meet = self._meeting("reading a gradient that no_sync has left")
        traffic = Traffic(
            Pass(
                self.replica, {name: parameter}, str, meet, unaveraged={name: own}, averages=True,
                gradient_dtype=self.gradient_dtype,
            )
        )  # fmt: skip
        agreement_on(self.replica.job, f"reading the gradient of {name}").check(())
        traffic.begin(())
        traffic.end()
        return _placed_like(parameter, traffic.averages[name])

    def _is_last(self) -> bool:
        """Whether no other call of the model is still to come in this backward pass."""
        now = current_backward_pass()
        waiting = (node for node, ran_in in list(self._nodes.items()) if ran_in != now)
        return not any(map(will_run_in_this_backward, waiting))

    def _meeting(self, purpose: str, compared: State | None = None) -> Callable[[], None]:
        """Now and then, it also checks that the replicas' copies of these are still the same."""
        job = self.replica.job
        copied = {
            name: (own.local, own.distribution)
            for name, tensor in (compared or {}).items()
            if (own := placed(tensor)).distribution
        }
        if (
            key := (purpose, *((x, where) for x, (_, where) in copied.items()))
        ) not in self._agreements:
            found = [
                replicas.Replica(n, name, replicas.holders(where.layout, job.rank()), False)
                for n, (name, (_, where)) in enumerate(copied.items())
            ]
            described = f"in {purpose} of data-parallel model {self.name}"
            self._agreements.put(key, agreement_on(job, described, found))
        agreement = self._agreements[key]
        return lambda: agreement.check([local for local, _ in copied.values()])


@dataclass
class _Unaveraged:
    """Stands behind a `.grad`, so that `zero_grad` drops it, and whoever reads it gets the mean."""

    model: Model
    name: str
    parameter: weakref.ref[torch.Tensor]
    own: torch.Tensor | None  # None on a rank that has no part of it
    earlier: torch.Tensor | None  # what `.grad` was
    is_taken: bool = False

    def install(self) -> None:
        parameter = self.parameter()
        assert parameter is not None
        parameter.grad = deferred(parameter, self)

    def take(self) -> torch.Tensor | None:
        parameter, own = self.parameter(), self.own
        assert parameter is not None
        parameter.grad, self.own, self.earlier, self.is_taken = self.earlier, None, None, True
        return own

    def __call__(self) -> Placed:
        if self.is_taken or (parameter := self.parameter()) is None:
            raise InputError(
                f"this is what the gradient of {self.name} was under no_sync, and a later backward "
                "has replaced it; read .grad again, or clone it at once"
            )
        mean = self.model.average(self.name, parameter, self.own)
        if self.earlier is not None:
            mean.local.add_(placed(self.earlier).local)
        return mean


def has_stored(state: State) -> bool:
    return any(map(_is_stored, state.values()))


def _is_stored(tensor: torch.Tensor) -> bool:
    return (where := distribution_of(tensor)) is not None and is_stored(where.layout)


def _unaveraged(state: State) -> dict[str, _Unaveraged]:
    gradients = ((name, x.grad) for name, x in state.items() if x.requires_grad and x.is_leaf)
    return {name: own for name, x in gradients if (own := getattr(x, "_make_placed", None))}


def _placed_like(parameter: torch.Tensor, local: torch.Tensor) -> Placed:
    _, shape, where = Held.of(parameter)
    return Placed(local, shape, where)
