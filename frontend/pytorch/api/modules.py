"""`parallelize`: a copy of a module that holds only this rank's shards, and runs compiled."""

from __future__ import annotations

import copy
import difflib
import fnmatch
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from shardfuse.errors import OptionError, ShardingError
from shardfuse.frontend.pytorch.api.data_parallel import DataParallelForward, new_model
from shardfuse.frontend.pytorch.api.forward import Forward
from shardfuse.frontend.pytorch.api.integrations import integrate
from shardfuse.frontend.pytorch.api.optimizers import watch_optimizers
from shardfuse.frontend.pytorch.api.recompute import recompute_submodules
from shardfuse.frontend.pytorch.data_parallel.replica import with_data_parallel
from shardfuse.frontend.pytorch.placed import named_state
from shardfuse.frontend.pytorch.specs import P, checked_spec
from shardfuse.frontend.pytorch.tensor.empty import install_to_empty
from shardfuse.frontend.pytorch.tensor.initial import from_first
from shardfuse.frontend.pytorch.tensor.sharded_tensor import ShardedTensor, shard, user_attributes
from shardfuse.ir.mesh import DeviceMesh
from shardfuse.launch.communicator import Communicator
from shardfuse.multidevice.execution.agreement import agree
from shardfuse.multidevice.execution.dry_run import DryRun
from shardfuse.multidevice.execution.sharding import check_ranks

Module = TypeVar("Module", bound=nn.Module)
ParallelPlan = Mapping[str, P | tuple[P, DeviceMesh]]
# What peft and torch's checkpoint_wrapper put into a parameter's name.
_WRAPPERS = re.compile(
    r"^base_model\.model\.|\b(base_layer|original_module|modules_to_save\.[^.]+"
    r"|_checkpoint_wrapped_module)\."
)


def parallelize(
    module: Module,
    mesh: DeviceMesh,
    plan: ParallelPlan,
    *,
    in_specs: Any = None,
    data_parallel: str | Sequence[str] | None = None,
    gradient_dtype: torch.dtype | None = None,
    recompute: str | Sequence[str] = (),
    **compile_options: Any,
) -> Module:
    """`plan` maps fnmatch patterns over parameter names to specs. The first that matches counts.

    Other parameters are replicated. `in_specs` shards the positional arguments: one P for all, or
    one P or None for each. The result has `explain` and `check`.

    Along the mesh axes `data_parallel`, each rank brings its own batch and gets its own results.
    Gradients are averaged, and travel as `gradient_dtype`. The result then has `no_sync` too.

    The submodules whose names match a pattern in `recompute` keep no activations for the backward.

    Every rank gets the parameters and buffers of the first rank of the meshes, as under DDP.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"parallelize takes a torch.nn.Module, not {module!r}; see compile")
    if gradient_dtype is not None and not data_parallel:
        raise OptionError("gradient_dtype is for data_parallel=; see partial_dtype, or drop it")
    state, mesh = named_state(module), with_data_parallel(mesh, data_parallel)
    chosen = {
        key: (spec, with_data_parallel(where, data_parallel))
        for key, (spec, where) in _chosen(state, plan, mesh).items()
    }
    meshes = [mesh, *(where for _, where in chosen.values() if isinstance(where, DeviceMesh))]
    team = _team_for(state, meshes)
    model = new_model(list(dict.fromkeys(meshes)), gradient_dtype) if data_parallel else None
    shards: dict[int, Any] = {}
    for name, tensor in state.items():
        if id(tensor) not in shards:
            spec, where = chosen.get(id(tensor), (P(), mesh))
            try:
                own = shard(from_first(tensor, team), where, spec)
            except ShardingError as error:
                raise ShardingError(f"{name}: {error}") from None
            is_parameter = isinstance(tensor, nn.Parameter)
            shards[id(tensor)] = nn.Parameter(own, tensor.requires_grad) if is_parameter else own
            vars(shards[id(tensor)]).update(user_attributes(tensor))
    parallel = copy.deepcopy(module, shards)
    watch_optimizers(state)
    _make_gradients_dense(parallel)
    if any(tensor.is_meta for tensor in state.values()):
        install_to_empty(parallel)
    recompute_submodules(parallel, recompute)
    own_forward = vars(parallel).get("forward")
    if model is None:
        Forward(parallel, own_forward, mesh, in_specs, compile_options).install()
    else:
        DataParallelForward(parallel, own_forward, model, in_specs, compile_options).install()
    integrate(parallel)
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


def _make_gradients_dense(module: nn.Module) -> None:
    """A ShardedTensor cannot be sparse. The gradient's values are the same either way."""
    for each in module.modules():
        if isinstance(each, nn.Embedding | nn.EmbeddingBag):
            each.sparse = False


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


def _chosen(
    state: Mapping[str, torch.Tensor], plan: ParallelPlan, mesh: DeviceMesh
) -> dict[int, tuple[P, DeviceMesh]]:
    by_name: dict[str, tuple[P, DeviceMesh]] = {}
    spellings = [(name, x) for name in state for x in {name, _WRAPPERS.sub("", name)}]
    for pattern, entry in plan.items():
        spec, where = entry if isinstance(entry, tuple) and len(entry) == 2 else (entry, mesh)
        start = re.split(r"[*?[]", pattern)[0]  # a plan may have a pattern for each parameter
        likely = (pair for pair in spellings if pair[1].startswith(start))
        if not (names := [name for name, x in likely if fnmatch.fnmatchcase(x, pattern)]):
            near = difflib.get_close_matches(pattern, state, n=3, cutoff=0)
            raise ShardingError(
                f"the pattern {pattern!r} matches no parameter; the nearest names are {near}"
            )
        choice = checked_spec(spec), where
        by_name |= {name: choice for name in names if name not in by_name}
    first: dict[int, str] = {}
    for name, choice in by_name.items():
        other = first.setdefault(id(state[name]), name)
        if by_name[other] != choice:
            raise ShardingError(
                f"{other} and {name} are one tied tensor, but are given {by_name[other][0]} and "
                f"{choice[0]} (on {by_name[other][1]} and {choice[1]}); name only one of them"
            )
    return {tensor: by_name[name] for tensor, name in first.items()}
