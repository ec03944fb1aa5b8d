"""The compiled forward of a parallelized module."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from shardfuse.frontend.pytorch.api.compiled import Compiled, Kind, constrain
from shardfuse.frontend.pytorch.compiler.function import PreparedCall, specs_by_leaf
from shardfuse.frontend.pytorch.graph.nodes import RECORDING, CaptureError
from shardfuse.frontend.pytorch.graph.trees import Flattener, Tensors
from shardfuse.frontend.pytorch.torch_private import children_of, state_dicts_of
from shardfuse.ir.mesh import DeviceMesh
from shardfuse.multidevice.diagnostics.explain import Plan
from shardfuse.runtime.torch_private import tree_map


class Forward:
    """Stands in for a module's forward. Its state is passed to the compiled function each time."""

    def __init__(
        self, module: nn.Module, own_forward: Any, mesh: DeviceMesh, in_specs: Any, options: Any
    ) -> None:
        self._made_from = (module, own_forward, mesh, in_specs, options)
        self._module, self._mesh, self._in_specs = module, mesh, in_specs
        self._forward = own_forward or type(module).forward.__get__(module)
        self._compiled = Compiled(self._run_with, **options)
        self.__signature__ = inspect.signature(self._forward)

    def install(self) -> None:
        vars(self._module).update(forward=self, explain=self.explain, check=self.check)

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        if RECORDING.get() is not None:
            return self._forward(*self._constrained(arguments), **named)
        return self._compiled._run(*self._prepare(arguments, named))

    def explain(self, /, *arguments: Any, **named: Any) -> Plan:
        return self._compiled._explain(self._prepare(arguments, named)[0])

    def check(self, /, *arguments: Any, **named: Any) -> None:
        with torch.no_grad():
            self._compiled._check(self._prepare(arguments, named)[0])

    def __deepcopy__(self, memo: dict[int, Any]) -> Forward:
        module, own_forward, *rest = self._made_from
        return Forward(copy.deepcopy(module, memo), copy.deepcopy(own_forward, memo), *rest)

    def _slots(self) -> list[tuple[dict[str, Any], str]]:
        modules = [self._module]
        for module in modules:  # `modules()` would build every name
            modules += (child for child in children_of(module).values() if child is not None)
        holders = (held for m in modules for held in state_dicts_of(m) if held)
        return [(held, name) for held in holders for name in held if held[name] is not None]

    def _prepare(self, arguments: Sequence[Any], named: Any) -> tuple[PreparedCall, Kind]:
        state = Tensors(held[name] for held, name in self._slots())
        return self._compiled._prepare(
            (state, self._module.training, arguments, named), {}, len(state)
        )

    def _run_with(self, state: Sequence[Any], training: bool, arguments: Any, named: Any) -> Any:
        with self._swapped_in(state):
            return self._forward(*self._constrained(arguments), **named)

    def _constrained(self, arguments: Sequence[Any]) -> Any:
        specs = self._in_specs
        if isinstance(specs, list | tuple):
            specs = [*specs, *[None] * len(arguments)][: max(len(arguments), len(specs))]
        if specs is None:
            return arguments
        # Objects are passed on as they are, as the function may change them.
        flattener = Flattener()
        structure = flattener.flatten(tuple(arguments))
        pairs = zip(flattener.leaves, specs_by_leaf(specs, structure), strict=True)
        chosen = {id(x): spec for x, spec in pairs if spec and isinstance(x, torch.Tensor)}
        return tree_map(
            lambda x: constrain(x, chosen[id(x)], self._mesh) if id(x) in chosen else x, arguments
        )

    @contextmanager
    def _swapped_in(self, state: Sequence[Any]) -> Iterator[None]:
        slots = self._slots()
        originals = [held[name] for held, name in slots]
        for (held, name), stand_in in zip(slots, state, strict=True):
            held[name] = stand_in
        try:
            yield
            for (held, name), stand_in in zip(slots, state, strict=True):
                if held[name] is stand_in:
                    continue
                if held[name] is None or held[name].shape != stand_in.shape:
                    raise CaptureError(
                        f"forward replaces the buffer {name!r} with one of another shape, which "
                        "cannot be captured; return that tensor instead"
                    )
                stand_in.detach().copy_(held[name].detach())
        finally:
            for (held, name), original in zip(slots, originals, strict=True):
                held[name] = original
