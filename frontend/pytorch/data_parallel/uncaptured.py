"""A data-parallel forward that cannot be captured runs as plain torch, on whole tensors.

Its ops may differ between replicas, so none of them can communicate. The weights are all gathered
before the first, and the gradients averaged after the last.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.autograd.function import once_differentiable

from shardfuse.frontend.pytorch.data_parallel.model import Model, State
from shardfuse.frontend.pytorch.data_parallel.traffic import Held, Traffic
from shardfuse.frontend.pytorch.placed import Placed, after_update, distribution_of, placed
from shardfuse.frontend.pytorch.tensor.moves import moved
from shardfuse.frontend.pytorch.tensor.per_rank import in_callers_context, note_caller
from shardfuse.frontend.pytorch.tensor.replicas import is_stored
from shardfuse.frontend.pytorch.tensor.sharded_tensor import wrap
from shardfuse.frontend.pytorch.torch_private import MODULE_TABLES, version_of
from shardfuse.multidevice.host.call_seed import CallSeed
from shardfuse.runtime.seeds import seeded


def run_uncaptured(model: Model, module: nn.Module, state: State, call: Callable[[], Any]) -> Any:
    meshes = {id(where.mesh): where.mesh for x in state.values() if (where := distribution_of(x))}
    fitting = {key for key, mesh in meshes.items() if model.replica.fits(mesh)}
    own = {n: x for n, x in state.items() if (at := distribution_of(x)) and id(at.mesh) in fitting}
    has_grad = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(has_grad):  # for version counters
        wholes = dict(zip(own, _Wholes.apply(model, state, own, *own.values()), strict=True))
        # A batch norm updates its running statistics behind their version counters' back.
        buffers = {n: wholes[n].clone() for n, x in own.items() if not isinstance(x, nn.Parameter)}
    versions = {name: version_of(whole) for name, whole in wholes.items()}
    device = next((x.device for x in wholes.values()), torch.device("cpu"))
    with _in_place_of(module, own, wholes), seeded(_seed(model), device):
        result = call()
    updated = [
        name
        for name, whole in wholes.items()
        if version_of(whole) != versions[name] or _differ(buffers.get(name, whole), whole)
    ]
    if updated:
        _write_back(model, {name: own[name] for name in updated}, wholes)
    return result


def _seed(model: Model) -> int:
    """The ranks of a replica must draw alike, and each replica differently."""
    part = model.replica.communicator
    (seed := CallSeed(part, torch.device("cpu"), part.size() > 1, is_for_host=True)).renew()
    return seed.number


def _differ(before: torch.Tensor, after: torch.Tensor) -> bool:
    return before is not after and not torch.allclose(before, after, 0, 0, equal_nan=True)


@contextmanager
def _in_place_of(module: nn.Module, state: State, wholes: State) -> Iterator[None]:
    """What the forward assigns meanwhile stays."""
    by_id = {id(tensor): wholes[name] for name, tensor in state.items()}
    tables = (getattr(each, name) for each in module.modules() for name in MODULE_TABLES)
    slots = [(table, key, x) for table in tables for key, x in table.items() if id(x) in by_id]
    try:
        for table, key, tensor in slots:
            table[key] = by_id[id(tensor)]
        yield
    finally:
        for table, key, tensor in slots:
            if table.get(key) is by_id[id(tensor)]:
                table[key] = tensor


def _write_back(model: Model, updated: State, wholes: State) -> None:
    traffic = Traffic(model.forward(updated, str, list(updated)))
    for name, tensor in updated.items():
        if (local := _part_of(model, Held.of(tensor), wholes[name].detach())) is not None:
            placed(tensor).local.data.copy_(local)
    traffic.begin(())
    traffic.end()
    after_update(*updated.values())


def _part_of(model: Model, held: Held, whole: torch.Tensor) -> torch.Tensor | None:
    """This rank's part within its replica, if it has one."""
    where = model.replica.distribution(held.where, held.shape)
    with model.replica.communicator.as_instance():
        return whole[where.region(held.shape).index(whole.device)] if where.is_held() else None


def _whole_of(model: Model, held: Held, local: torch.Tensor) -> torch.Tensor:
    where = model.replica.distribution(held.where, held.shape)
    with model.replica.communicator.as_instance():
        if where.is_everywhere():  # a parameter is only read, and a buffer is compared afterwards
            return local.detach() if isinstance(held.tensor, nn.Parameter) else local.clone()
        return moved(Placed(local, held.shape, where), None).local.detach()


class _Wholes(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, model: Model, state: State, own: State, *_: Any) -> Any:
        note_caller(context)
        context.set_materialize_grads(False)
        context.model, context.state, context.own = model, state, own
        model.expect_backward(context)
        held = {name: Held.of(tensor) for name, tensor in own.items()}
        stored = [n for n, x in held.items() if is_stored(x.where.layout) and x.where.is_held()]
        tags = {name: (name, own[name].dtype) for name in stored}
        traffic = Traffic(model.forward(state, _name_of, ()))
        traffic.begin([(True, tag) for tag in tags.values()])
        gathered = {name: traffic.fetch(tag) for name, tag in tags.items()}
        traffic.end()
        wholes = [
            _whole_of(model, x, gathered.pop(name) if name in tags else placed(x.tensor).local)
            for name, x in held.items()
        ]
        pairs = zip(wholes, own.values(), strict=True)
        context.mark_non_differentiable(*(whole for whole, x in pairs if not x.requires_grad))
        return tuple(wholes)

    @staticmethod
    @in_callers_context
    @once_differentiable
    def backward(context: Any, *arriving: torch.Tensor | None) -> Any:
        model: Model = context.model
        own: Mapping[str, torch.Tensor] = context.own
        pairs = zip(own, arriving, strict=True)
        given = {name: x.to_dense() for name, x in pairs if x is not None}

        def differentiate(traffic: Traffic) -> None:
            tags: Sequence[Any] = [(name, own[name].dtype) for name in reversed(given)]
            traffic.begin([(False, tag) for tag in tags])
            for tag in tags:
                local = _part_of(model, Held.of(own[tag[0]]), given[tag[0]])
                traffic.deliver(tag, None if local is None else local.clone())
            traffic.end()

        inputs = [name for name, tensor in own.items() if tensor.requires_grad]
        found = model.gradients(context, context.state, _name_of, {}, inputs, differentiate)
        return None, None, None, *(wrap(found[name]) if name in found else None for name in own)


def _name_of(tag: Any) -> str:
    return str(tag[0])
