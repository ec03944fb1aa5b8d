"""Gives each rank a batch of its own, as under DDP, though several ranks must run every call.

accelerate deals a different batch to each rank, and the ranks of a tensor-parallel model need the
same one. So they run all their batches in turn. Each rank gets the results of its own batch, and
the gradient is the mean of them all. The library's sampling, loss scaling and metrics stay right.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from shardfuse.frontend.pytorch.graph.nodes import RECORDING
from shardfuse.frontend.pytorch.tensor.sharded_tensor import ShardedTensor
from shardfuse.launch.communicator import Communicator
from shardfuse.multidevice.execution.agreement import agree
from shardfuse.runtime.torch_private import tree_leaves, tree_map, tree_map_only

_VALUES = (type(None), bool, int, float, str)


@dataclass(frozen=True)
class Turns:
    """`team` is the ranks that run each call together.

    With `merges`, equal batches run once. FSDP needs as many calls from every replica.
    """

    team: Communicator
    merges: bool

    def run(self, forward: Callable[..., Any], arguments: Any, named: Any) -> Any:
        given = (arguments, named)
        leaves = tree_leaves(given)
        if RECORDING.get() is not None or not all(map(_can_travel, leaves)):
            return forward(*arguments, **named)  # as in `generate`; it compares the ranks' inputs
        agree(self.team, "sharing the ranks' batches", [f"it is {tree_map(lambda _: 0, given)}"])
        batches = _from_every_rank(self.team, leaves)
        if self.merges and all(_are_equal(batch, leaves) for batch in batches):
            batches = batches[:1]
        own, outputs = self.team.rank() % len(batches), []
        for turn, batch in enumerate(batches):
            arguments, named = _refilled(given, batch)
            made = tree_map_only(ShardedTensor, ShardedTensor.full, forward(*arguments, **named))
            outputs.append([x for x in tree_leaves(made) if _has_gradient(x)])
            if turn == own:
                result = made
        if not outputs[own]:
            return result
        counts, flat = list(map(len, outputs)), [x for each in outputs for x in each]
        joined = iter(_Own.apply(self.team, counts, *flat))
        return tree_map(lambda x: next(joined) if _has_gradient(x) else x, result)


class _Own(torch.autograd.Function):
    """Picks this rank's outputs from those of all turns. `counts` says how many each turn has."""

    @staticmethod
    def forward(context: Any, team: Communicator, counts: Sequence[int], *outputs: Any) -> Any:
        context.set_materialize_grads(False)
        context.team, context.turns = team, len(counts)
        own = team.rank() % len(counts)
        return tuple(x.detach() for x in outputs[sum(counts[:own]) :][: counts[own]])

    @staticmethod
    @once_differentiable
    def backward(context: Any, *own: torch.Tensor | None) -> Any:
        team: Communicator = context.team
        agree(team, "sharing the gradients of the ranks' results", [])
        by_rank, gradients = _from_every_rank(team, own), []
        for turn in range(context.turns):
            for parts in zip(*by_rank[turn :: context.turns], strict=True):
                given = [x for x in parts if x is not None]
                gradients.append(sum(given) / team.size() if given else None)
        return None, None, *gradients


def _can_travel(leaf: object) -> bool:
    return type(leaf) in _VALUES or (type(leaf) is torch.Tensor and not leaf.requires_grad)


def _has_gradient(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.requires_grad


def _refilled(tree: Any, leaves: Sequence[Any]) -> Any:
    remaining = iter(leaves)
    return tree_map(lambda _: next(remaining), tree)


def _are_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    pairs = zip(first, second, strict=True)
    return _described(first) == _described(second) and all(
        torch.equal(x, y) for x, y in pairs if isinstance(x, torch.Tensor)
    )


def _described(leaves: Sequence[Any]) -> str:
    return json.dumps(leaves, default=lambda x: [str(x.dtype), x.shape, x.is_cuda])


def _from_every_rank(team: Communicator, own: Sequence[Any]) -> list[list[Any]]:
    """The ranks have as many leaves, which may differ in all else."""
    return [_from_rank(team, root, own) for root in range(team.size())]


def _from_rank(team: Communicator, root: int, own: Sequence[Any]) -> list[Any]:
    def spread(mine: Any, dtype: torch.dtype, shape: Sequence[int], device: Any = "cpu") -> Any:
        tensor = torch.empty(shape, dtype=dtype, device=device)
        if team.rank() == root:
            tensor.copy_(mine)
        if tensor.numel():
            flat = tensor.view(-1).view(torch.uint8)
            team.broadcast(flat, tuple(range(team.size())), "for another rank's batch", root)
        return tensor

    def spread_leaf(mine: Any, described: Any) -> Any:
        if not isinstance(described, list):
            return described
        name, shape, is_cuda = described
        dtype = getattr(torch, name.removeprefix("torch."))
        return spread(mine, dtype, shape, team.device() if is_cuda else "cpu")

    text = torch.frombuffer(bytearray(_described(own).encode()), dtype=torch.uint8)
    text = spread(text, torch.uint8, [int(spread(torch.tensor(len(text)), torch.int64, []))])
    return list(map(spread_leaf, own, json.loads(text.numpy().tobytes())))
