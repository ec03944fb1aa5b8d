"""Writes a script that defines a fusion and calls it, in a job of the same size."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from shardfuse.frontend.nvfuser.repro.calls import RecordedCall, Rfactor
from shardfuse.frontend.nvfuser.repro.source import SourceWriter, literal
from shardfuse.frontend.nvfuser.repro.transforms import Loops, placement_lines
from shardfuse.ir.formats.printer import indented
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.tensor_view import TensorView, tensors
from shardfuse.ir.mesh import MESH_AXES, DeviceMesh

# Integers are often indices or offsets, which random ones would not do for.
_MOST_INTEGERS_SPELLED_OUT = 1024


def repro_script(fusion: Fusion, calls: Sequence[RecordedCall | Rfactor], call_source: str) -> str:
    writer = _ShardingWriter()
    for call in calls:
        writer.write(call)
    for tensor in tensors(fusion.statements()):
        writer.finish(tensor)
    ranks = 1 + max((max(mesh.ranks) for mesh in writer.meshes), default=0)
    launch = [f"# Start {ranks} ranks, with mpirun -n or torchrun --nproc-per-node."] * (ranks > 1)
    lines = [
        f"# Written with torch {torch.__version__}.",
        *launch,
        "import torch",
        "from shardfuse import DataType, DeviceMesh, FusionDefinition",
        "from shardfuse.multidevice import Communicator, shard_tensor",
        "",
        writer.function(),
        "",
        "with FusionDefinition() as fd:",
        "    nvfuser_fusion(fd)",
        "",
        call_source,
    ]
    return "\n".join(lines)


def call_source(fusion: Fusion, inputs: Sequence[object], options: Mapping[str, object]) -> str:
    """Makes inputs like these and executes. Inputs that do not fit the fusion are kept so."""
    declared = dict(enumerate(fusion.inputs()))
    has_mesh = any(tensor.mesh for tensor in fusion.tensors())
    entries = []
    for position, given in enumerate(inputs):
        if not isinstance(given, torch.Tensor):
            entries.append(literal(given))
            continue
        # The script runs on every rank, and each has a GPU of its own.
        is_own_gpu = has_mesh and given.is_cuda
        device = "Communicator.instance().device()" if is_own_gpu else literal(str(given.device))
        value = declared.get(position)
        if isinstance(value, TensorView) and (shape := _sharded_shape(value, given)):
            entries.append(_shard_source(given, shape, position, device))
        else:
            entries.append(_tensor_source(given, device))
    named = "".join(f", {key}={literal(value)}" for key, value in options.items())
    lines = [
        "torch.manual_seed(0)",
        "inputs = [",
        *indented((f"{entry}," for entry in entries), depth=2),
        "]",
        f"outputs = fd.execute(inputs{named})\n",
    ]
    return "\n".join(lines)


class _ShardingWriter(SourceWriter):
    def __init__(self) -> None:
        super().__init__()
        self.meshes: list[DeviceMesh] = []
        self._mesh_names: dict[str, str] = {}
        self._given: dict[TensorView, DeviceMesh] = {}

    def write(self, call: RecordedCall | Rfactor) -> None:
        for tensor, mesh in call.meshes.items() if isinstance(call, RecordedCall) else ():
            self._set_mesh(tensor, mesh)
        super().write(call)

    def finish(self, tensor: TensorView) -> None:
        if not self.knows(tensor):  # nothing leads a user to it
            return
        if tensor.mesh is not None and not tensor.mesh_is_inherited:
            self._set_mesh(tensor, tensor.mesh)
        self.transform(tensor, Loops.of(tensor))
        self.lines += placement_lines(self.text(tensor), tensor)

    def _set_mesh(self, tensor: TensorView, mesh: DeviceMesh) -> None:
        if self._given.get(tensor) is mesh:
            return
        self._given[tensor] = mesh
        grid = torch.tensor(mesh.ranks).reshape(mesh.shape)
        is_named = mesh.names != tuple(axis.name for axis in mesh.axes)
        names = f", names={literal(map(str, mesh.names))}" if is_named else ""
        if (source := f"DeviceMesh({literal(grid)}{names})") not in self._mesh_names:
            self._mesh_names[source] = f"mesh{len(self.meshes)}"
            self.meshes.append(mesh)
            self.lines.append(f"{self._mesh_names[source]} = {source}")
        self.lines.append(f"{self.text(tensor)}.set_device_mesh({self._mesh_names[source]})")


def _sharded_shape(value: TensorView, shard: torch.Tensor) -> list[int] | None:
    """The global shape, read as a call reads it, if the input is sharded."""
    domain = value.domain()
    parallel = [axis for axis in domain.loop if axis.parallel_type in MESH_AXES]
    if value.mesh is None or not parallel or shard.ndim != value.ndim:
        return None
    shape = list(shard.shape)
    for along, ranks in zip(value.mesh.axes, value.mesh.shape, strict=True):
        for axis in parallel:
            if axis.parallel_type is along:
                shape[value.axes.index(domain.logical_ancestors(axis)[0])] *= ranks
    return [n if isinstance(n, int) else size for n, size in zip(value.extents, shape, strict=True)]


def _shard_source(shard: torch.Tensor, shape: list[int], position: int, device: str) -> str:
    """Other ranks' shards may differ in size, so the whole is made and then cut."""
    source = f"shard_tensor({_random_source(shard, shape)}, fd.fusion.inputs()[{position}])"
    if (order := list(shard.dim_order())) != sorted(order):
        back = [order.index(axis) for axis in range(shard.ndim)]
        source += f".permute({order}).contiguous().permute({back})"
    return f"{source}.to({device})"


def _tensor_source(tensor: torch.Tensor, device: str) -> str:
    shape, strides = list(tensor.shape), list(tensor.stride())
    is_plain = tensor.is_contiguous()
    steps = ((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    stored = tensor if is_plain else tensor.detach().as_strided([1 + sum(steps)], [1])
    if _has_integers(tensor) and stored.numel() <= _MOST_INTEGERS_SPELLED_OUT:
        source = f"torch.tensor({literal(stored)}, dtype={tensor.dtype})"
    else:
        source = _random_source(tensor, list(stored.shape))
    return f"{source}.to({device})" + ("" if is_plain else f".as_strided({shape}, {strides})")


def _random_source(like: torch.Tensor, shape: list[int]) -> str:
    if like.is_floating_point() or like.is_complex():
        parts = ", dtype=torch.complex64" if like.is_complex() else ""
        return f"torch.randn({shape}{parts}).to({like.dtype})"
    low, high = map(int, like.long().aminmax()) if _has_integers(like) else (0, 1)
    return f"torch.randint({low}, {min(high + 1, 2**63 - 1)}, {shape}).to({like.dtype})"


def _has_integers(tensor: torch.Tensor) -> bool:
    has_values = tensor.numel() > 0 and tensor.untyped_storage().device.type != "meta"
    return has_values and not (tensor.is_floating_point() or tensor.is_complex())
