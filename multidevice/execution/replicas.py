"""The inputs of which several ranks hold a copy, and how much of them each call compares."""

from __future__ import annotations

import ctypes
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardfuse.ir import ops
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import Layout, layout_of
from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.ir.graph.values import Val
from shardfuse.ir.transforms.repeats import Repeat
from shardfuse.launch.control.tally import PRIME, place_weights, rank_weight
from shardfuse.runtime.torch_private import FakeTensor

# docs/debugging.md states these four.
TENSORS_IN_EVERY_CALL = 8
CALLS_BETWEEN_FULL_CHECKS = 64
ELEMENTS_AT_FIRST, ELEMENTS_LATER = 1 << 20, 1 << 12
_BINS = 64

# A checksum of what must match exactly, then the sum and the allowed error of each bin of the rest.
Sketch = tuple[int, list[float], list[float]]


@dataclass(frozen=True)
class Replica:
    position: int
    subject: str
    team: Sequence[int]  # the ranks that must hold what this one does; none if it holds nothing
    is_plain: bool  # the caller made it, and no earlier call did


class Replicas:
    """Which are compared depends only on the Fusion and on a count that all ranks share."""

    def __init__(self, replicas: Sequence[Replica], rank: int) -> None:
        pairs = zip(replicas, place_weights(), strict=False)
        self._all = [(x, weight * rank_weight(rank, x.team) % PRIME) for x, weight in pairs]
        few = len(replicas) <= TENSORS_IN_EVERY_CALL
        self._usual = [x for x in self._all if few or x[0].is_plain][:TENSORS_IN_EVERY_CALL]

    def share(self, inputs: Sequence[Any], count: int) -> int:
        """For the call of this number, from 1."""
        return sum(weight * _checksum(part) for _, weight, part in self._compared(inputs, count))

    def sketches(self, inputs: Sequence[Any], count: int) -> dict[str, tuple[int, Sketch]]:
        """For when the bits differ. By subject, each with the first rank of its team."""
        compared = self._compared(inputs, count)
        return {x.subject: (x.team[0], _sketch(part)) for x, _, part in compared}

    def _compared(
        self, inputs: Sequence[Any], count: int
    ) -> list[tuple[Replica, int, torch.Tensor]]:
        is_full = count.bit_count() == 1 or count % CALLS_BETWEEN_FULL_CHECKS == 0
        most = ELEMENTS_AT_FIRST if count == 1 else ELEMENTS_LATER
        return [
            (replica, weight, _sample(tensor, most))
            for replica, weight in (self._all if is_full else self._usual)
            if weight and ((tensor := inputs[replica.position]).is_cpu or is_full)
            if _is_readable(tensor)
        ]


def replicas_of(fusion: Fusion, rank: int, repeats: Sequence[Repeat] = ()) -> list[Replica]:
    """An input with no mesh must be the same on all ranks of the Fusion's meshes."""
    meshes = {tensor.mesh for tensor in fusion.tensors() if tensor.mesh is not None}
    everyone, found = sorted({member for mesh in meshes for member in mesh.ranks}), []
    inputs = fusion.inputs()
    # A folded Fusion reads only its first layers' inputs.
    read_as = {
        n: inputs[places[0]] for repeat in repeats for places in repeat.inputs for n in places
    }
    for position, value in enumerate(inputs):
        if not isinstance(value, TensorView):
            continue
        if (source := _first_read(read_as.get(position, value))) is None:
            continue
        subject = f"input {position}, first read at {source},"
        if value.mesh is None:
            found.append(Replica(position, subject, everyone, is_plain=True))
        elif has_copies(layout := layout_of(value)) and value.pins_ops is not False:
            # A backward's activations are left out: a GPU's atomic sums round them differently.
            found.append(Replica(position, subject, holders(layout, rank), is_plain=False))
    return found


def holders(layout: Layout, rank: int) -> Sequence[int]:
    """The ranks that hold the same part as this one."""
    mesh = layout.mesh
    return mesh.team(rank, set(mesh.axes) - set(layout.mesh_axes)) if rank in mesh else ()


def differ(ours: Sketch, theirs: Sketch) -> bool:
    """By more than rounding."""
    bins = zip(ours[1], theirs[1], ours[2], theirs[2], strict=True)
    return ours[0] != theirs[0] or any(abs(a - b) > min(errors) for a, b, *errors in bins)


def has_copies(layout: Layout) -> bool:
    return len(holders(layout, layout.mesh.ranks[0])) > 1


def _first_read(value: Val) -> str | None:
    """The line. Memory that is only filled, by us or by torch's random ops, may hold anything."""
    writes = [use for use in value.consumers if use.op is ops.ASSIGN and use.inputs[1] is value]
    reads = (use for use in value.consumers if use not in writes)
    return next((use.source for use in reads if not writes or use.op is not ops.TORCH), None)


def _is_readable(tensor: torch.Tensor) -> bool:
    if isinstance(tensor, FakeTensor):
        return False
    return tensor.is_cpu or (tensor.is_cuda and not torch.cuda.is_current_stream_capturing())


def _sample(tensor: torch.Tensor, most: int) -> torch.Tensor:
    """Contiguous, and on the host. Its elements are evenly spaced, whatever the strides are."""
    if (length := tensor.numel()) > most:
        step = -(-length // most)
        while math.gcd(step, length) > 1:  # or it would see only some columns
            step += 1
        if tensor.is_contiguous():
            tensor = tensor.detach().view(-1)[::step]
        else:
            places = torch.arange(0, length, step, device=tensor.device)
            tensor = tensor.detach()[torch.unravel_index(places, tensor.shape)]
    return tensor.contiguous() if tensor.is_cpu else tensor.detach().contiguous().cpu()


def _checksum(dense: torch.Tensor) -> int:
    return zlib.crc32(ctypes.string_at(dense.data_ptr(), dense.nbytes))


def _sketch(dense: torch.Tensor) -> Sketch:
    if not (dense.is_floating_point() or dense.is_complex()) or not dense.numel():
        return _checksum(dense), [], []
    parts = torch.view_as_real(dense.detach()) if dense.is_complex() else dense.detach()
    values = parts.flatten().double()
    # Masks hold the largest numbers, which would hide any other in their bins.
    is_ordinary = values.abs() < min(torch.finfo(parts.dtype).max / 2, 1e100)
    kinds = torch.where(is_ordinary, 0, values.sign().nan_to_num() + 2).to(torch.uint8)
    values = torch.where(is_ordinary, values, 0)
    # Random weights keep two differences from cancelling.
    generator = torch.Generator().manual_seed(0)
    weights = torch.empty_like(values).uniform_(-1, 1, generator=generator)
    weights += weights.sign() / 2
    sums = [float(part.sum()) for part in (values * weights).chunk(_BINS)]
    # A sum that cancels keeps the rounding errors of its larger terms.
    scales = (values.abs() + values.abs().mean()).chunk(_BINS)
    tolerance = torch.finfo(parts.dtype).eps * (128 if parts.itemsize > 2 else 2)
    return _checksum(kinds), sums, [tolerance * float(part.norm()) for part in scales]
