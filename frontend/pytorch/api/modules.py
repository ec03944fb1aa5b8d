"""`parallelize`: a copy of a module that holds only this rank's shards, and runs compiled."""

from __future__ import annotations

import copy
import difflib
import fnmatch
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

from shardfuse.errors import ShardingError
from shardfuse.frontend.pytorch.api.compiled import Compiled, Kind, constrain
from shardfuse.frontend.pytorch.compiler.function import PreparedCall, specs_by_leaf
from shardfuse.frontend.pytorch.graph.nodes import RECORDING, CaptureError
from shardfuse.frontend.pytorch.graph.trees import Flattener, Tensors
from shardfuse.frontend.pytorch.specs import P, checked_spec
from shardfuse.frontend.pytorch.tensor.sharded_tensor import ShardedTensor, shard
from shardfuse.frontend.pytorch.torch_private import children_of, state_dicts_of
from shardfuse.ir.mesh import DeviceMesh
from shardfuse.multidevice.diagnostics.explain import Plan
from shardfuse.runtime.torch_private import tree_map

Module = TypeVar("Module", bound=nn.Module)
ParallelPlan = Mapping[str, P | tuple[P, DeviceMesh]]


def parallelize(
    module: Module,
    mesh: DeviceMesh,
    plan: ParallelPlan,
    *,
    in_specs: Any = None,
    **compile_options: Any,
) -> Module:
    """`plan` maps fnmatch patterns over parameter names to specs. The first that matches counts.

    Other parameters are replicated. `in_specs` shards the positional arguments: one P for all, or
    one P or None for each. The result has `explain` and `check`.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"parallelize takes a torch.nn.Module, not {module!r}; see compile")
    chosen = _chosen(named_state(module), plan, mesh)
    shards: dict[int, Any] = {}
    for name, tensor in named_state(module).items():
        if id(tensor) not in shards:
            spec, where = chosen.get(id(tensor), (P(), mesh))
            try:
                own = shard(tensor, where, spec)
            except ShardingError as error:
                raise ShardingError(f"{name}: {error}") from None
            is_parameter = isinstance(tensor, nn.Parameter)
            shards[id(tensor)] = nn.Parameter(own, tensor.requires_grad) if is_parameter else own
    parallel = copy.deepcopy(module, shards)
    _Forward(parallel, vars(parallel).get("forward"), mesh, in_specs, compile_options).install()
    return parallel


def full_state_dict(module: nn.Module) -> dict[str, Any]:
    """The whole parameters and buffers, on every rank, under their own names. Ties are kept."""
    state = module.state_dict(keep_vars=True)
    wholes: dict[int, Any] = {}
    for value in state.values():
        if id(value) not in wholes:
            own: Any = value.detach() if isinstance(value, torch.Tensor) else value
            wholes[id(value)] = own.full() if isinstance(own, ShardedTensor) else own
    return {name: wholes[id(value)] for name, value in state.items()}


def named_state(module: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and buffers, under every name that they have."""
    parameters = module.named_parameters(remove_duplicate=False)
    return dict([*parameters, *module.named_buffers(remove_duplicate=False)])


def _chosen(
    state: Mapping[str, torch.Tensor], plan: ParallelPlan, mesh: DeviceMesh
) -> dict[int, tuple[P, DeviceMesh]]:
    by_name: dict[str, tuple[P, DeviceMesh]] = {}
    for pattern, entry in plan.items():
        spec, where = entry if isinstance(entry, tuple) and len(entry) == 2 else (entry, mesh)
        if not (names := [name for name in state if fnmatch.fnmatchcase(name, pattern)]):
            near = difflib.get_close_matches(pattern, state, n=3, cutoff=0)
            raise ShardingError(
                f"the pattern {pattern!r} matches no parameter; the nearest names are {near}"
            )
        by_name = dict.fromkeys(names, (checked_spec(spec), where)) | by_name
    first: dict[int, str] = {}
    for name, choice in by_name.items():
        other = first.setdefault(id(state[name]), name)
        if by_name[other] != choice:
            raise ShardingError(
                f"{other} and {name} are one tied tensor, but are given {by_name[other][0]} and "
                f"{choice[0]} (on {by_name[other][1]} and {choice[1]}); name only one of them"
            )
    return {tensor: by_name[name] for tensor, name in first.items()}


class _Forward:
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

    def __deepcopy__(self, memo: dict[int, Any]) -> _Forward:
        module, own_forward, *rest = self._made_from
        return _Forward(copy.deepcopy(module, memo), copy.deepcopy(own_forward, memo), *rest)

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
