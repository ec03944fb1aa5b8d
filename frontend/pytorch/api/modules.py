"""`parallelize`: a copy of a module that holds only this rank's shards, and runs compiled."""

from __future__ import annotations

import copy
import difflib
import fnmatch
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from shardfuse.errors import ShardingError
from shardfuse.frontend.pytorch.api.forward import Forward
from shardfuse.frontend.pytorch.specs import P, checked_spec
from shardfuse.frontend.pytorch.tensor.sharded_tensor import ShardedTensor, shard
from shardfuse.ir.mesh import DeviceMesh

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
    Forward(parallel, vars(parallel).get("forward"), mesh, in_specs, compile_options).install()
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
