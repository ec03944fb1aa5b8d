"""`parallelize`: a copy of a module that holds only this rank's shards, and runs compiled."""

from __future__ import annotations

import copy
import difflib
import fnmatch
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from shardfuse.errors import ShardingError
from shardfuse.frontend.pytorch.api.forward import Forward
from shardfuse.frontend.pytorch.placed import placed
from shardfuse.frontend.pytorch.specs import P, checked_spec
from shardfuse.frontend.pytorch.tensor.sharded_tensor import ShardedTensor, shard
from shardfuse.ir.mesh import DeviceMesh
from shardfuse.launch.communicator import Communicator
from shardfuse.multidevice.execution.agreement import agree
from shardfuse.multidevice.execution.dry_run import DryRun
from shardfuse.multidevice.execution.sharding import check_ranks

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

    Every rank gets the parameters and buffers of the first rank of the meshes, as under DDP.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"parallelize takes a torch.nn.Module, not {module!r}; see compile")
    state = named_state(module)
    chosen = _chosen(state, plan, mesh)
    meshes = [mesh, *(where for _, where in chosen.values() if isinstance(where, DeviceMesh))]
    team = _team_for(state, meshes)
    shards: dict[int, Any] = {}
    for name, tensor in state.items():
        if id(tensor) not in shards:
            spec, where = chosen.get(id(tensor), (P(), mesh))
            try:
                own = shard(_from_first(tensor, team), where, spec)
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


def _team_for(state: Mapping[str, torch.Tensor], meshes: Sequence[DeviceMesh]) -> tuple[int, ...]:
    """The ranks that share the first one's values, once all have shown tensors of like shapes."""
    job = Communicator.instance()
    for mesh in dict.fromkeys(meshes):
        check_ranks(mesh, job.size(), "the module")
    team = tuple(sorted({rank for mesh in set(meshes) for rank in mesh.ranks}))
    if len(team) == 1 or isinstance(job, DryRun) or all(x.is_meta for x in state.values()):
        return ()
    first_names = {id(tensor): name for name, tensor in reversed([*state.items()])}
    facts = [
        f"{name} is {x.dtype} of shape {list(x.shape)} on {x.device.type}"
        if first_names[id(x)] == name
        else f"{name} is tied to {first_names[id(x)]}"
        for name, x in state.items()
    ]
    agree(job, "parallelizing a module", [*facts, f"its meshes have the ranks {team}"])
    return team if job.rank() in team else ()


def _from_first(tensor: torch.Tensor, team: tuple[int, ...]) -> torch.Tensor:
    """A copy with the values of the team's first rank. The caller's module stays as it is."""
    if not team or tensor.is_meta or not tensor.numel() or placed(tensor).distribution is not None:
        return tensor
    job = Communicator.instance()
    device = job.device() if tensor.is_cuda else tensor.device
    own = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    if job.rank() == team[0]:
        own.copy_(tensor.detach())
    job.broadcast(own.view(-1), team, "for a module's initial values")
    return own.to(tensor.device).requires_grad_(tensor.requires_grad)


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
