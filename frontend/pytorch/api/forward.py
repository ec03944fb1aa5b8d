"""The compiled forward of a parallelized module."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from shardfuse.frontend.pytorch.api.compiled import Compiled
from shardfuse.frontend.pytorch.compiler.function import specs_by_leaf
from shardfuse.frontend.pytorch.graph.nodes import RECORDING
from shardfuse.frontend.pytorch.graph.trees import Flattener
from shardfuse.frontend.pytorch.specs import checked_spec
from shardfuse.frontend.pytorch.tensor.empty import refuse_meta
from shardfuse.ir.mesh import DeviceMesh


class Forward(Compiled):
    """Stands in for a module's forward, and finds the parameters as any compiled function does."""

    def __init__(
        self, module: nn.Module, own_forward: Any, mesh: DeviceMesh, in_specs: Any, options: Any
    ) -> None:
        self.__signature__ = inspect.signature(own_forward or type(module).forward.__get__(module))
        parameters = self.__signature__.parameters.values()
        names = tuple(x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD)

        def forward(*arguments: Any, **named: Any) -> Any:
            if in_specs is not None and RECORDING.get() is not None:
                by_name = (named.get(name) for name in names[len(arguments) :])
                _constrain_in_place((*arguments, *by_name), mesh, in_specs)
            return (own_forward or type(module).forward.__get__(module))(*arguments, **named)

        super().__init__(forward, **options)
        self._made_from = (module, own_forward, mesh, in_specs, options)
        self._has_values = False

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        if RECORDING.get() is None and not self._has_values:
            refuse_meta(self._made_from[0])
            self._has_values = True
        return super().__call__(*arguments, **named)

    def check(self, /, *arguments: Any, **named: Any) -> None:
        refuse_meta(self._made_from[0])
        super().check(*arguments, **named)

    def install(self) -> None:
        vars(self._made_from[0]).update(forward=self, explain=self.explain, check=self.check)

    def __deepcopy__(self, memo: dict[int, Any]) -> Forward:
        made = self._copy(memo)
        # Copying the module comes back here, and its `explain` must belong to its own forward.
        copied: Forward = memo.setdefault(id(self), made)
        return copied

    def _copy(self, memo: dict[int, Any]) -> Forward:
        module, own_forward, *rest = self._made_from
        return Forward(copy.deepcopy(module, memo), copy.deepcopy(own_forward, memo), *rest)


def _constrain_in_place(arguments: Sequence[Any], mesh: DeviceMesh, specs: Any) -> None:
    """The forward may change the lists and objects among its arguments, so it gets no copies."""
    if isinstance(specs, list | tuple):
        specs = [*specs, *[None] * len(arguments)][: max(len(arguments), len(specs))]
        specs[: len(arguments)] = (
            None if x is None else y for x, y in zip(arguments, specs, strict=False)
        )
    recording, flattener = RECORDING.get(), Flattener()
    by_leaf = specs_by_leaf(specs, flattener.flatten(tuple(arguments)))
    for place, (leaf, spec) in enumerate(zip(flattener.leaves, by_leaf, strict=True)):
        if spec and isinstance(leaf, torch.Tensor) and place not in flattener.inner:
            tensor = recording.fake(leaf)
            recording.define("constrain", (tensor, checked_spec(spec), mesh), {}, [tensor])
