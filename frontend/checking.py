"""Compares a sharded run with the same Fusion run op by op, by torch, on whole tensors."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from shardfuse.errors import ShardfuseError
from shardfuse.ir import ops
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import Layout, layout_of
from shardfuse.ir.graph.tensor_view import TensorView, operands, results, tensors
from shardfuse.ir.mesh import DeviceMesh
from shardfuse.ir.ops.attrs import NO_ATTRS
from shardfuse.ir.transforms.rewrite import copy_value
from shardfuse.launch.communicator import Communicator
from shardfuse.launch.transport import as_bytes
from shardfuse.multidevice.execution.arguments import KnownSizes
from shardfuse.multidevice.execution.executor import Executor
from shardfuse.multidevice.resharding.regions import Region
from shardfuse.runtime.reference.evaluate import evaluate_reference
from shardfuse.runtime.torch_types import TORCH_DTYPES


def check_every_value(fusion: Fusion, inputs: Sequence[Any], known: KnownSizes = ()) -> None:
    """Raises on every rank at the first value that differs from one device's. No input changes."""
    device = next((x.device for x in inputs if isinstance(x, torch.Tensor)), None)
    wholes = whole_inputs(fusion, list(inputs), device, known)
    exprs = [expr for expr in fusion.exprs() if expr.op is not ops.ASSIGN]
    made = [tensor for expr in exprs for tensor in results(expr)]
    ends = [
        x.producer.inputs[0] if x not in fusion.returned() and x.producer else x
        for x in fusion.outputs()
    ]
    results_only, every_value = (
        Fusion.over(fusion.container, fusion.inputs(), exprs, shown, fusion)
        for shown in (tensors(ends), made)
    )
    in_replicas = _unlike_replicas(fusion, wholes)
    # Asking for every value changes what fuses, so the results are tried as they really are first.
    in_results = _first_difference(results_only, inputs, wholes, known)
    if in_replicas or in_results:
        in_any_value = _first_difference(every_value, inputs, wholes, known)
        raise ShardfuseError(in_replicas or in_any_value or in_results)


def _unlike_replicas(fusion: Fusion, wholes: Sequence[Any]) -> str:
    def digest(whole: Any) -> str:
        if not isinstance(whole, torch.Tensor):
            return repr(whole)
        flat = whole.detach().cpu().contiguous().view(-1)
        return hashlib.sha256(as_bytes(flat).numpy().data).hexdigest()

    ranks = _from_every_rank(fusion, list(map(digest, wholes)))
    for position, copies in enumerate(zip(*ranks, strict=True)):
        for rank, copy in enumerate(copies):
            if copy != copies[0]:
                readers = fusion.inputs()[position].uses()
                where = f", first read at {readers[0].source}," if readers else ""
                return (
                    f"input {position}{where} is replicated, but differs between rank 0 and rank "
                    f"{rank}; give every rank the same values (is each seeded alike?), or shard it"
                )
    return ""


def _first_difference(
    fusion: Fusion, inputs: Sequence[Any], wholes: Sequence[Any], known: KnownSizes
) -> str:
    executor = Executor(fusion)
    outputs = executor.run(inputs, known=known)
    found = (len(outputs), "")
    for position, difference in enumerate(differences(fusion, executor, inputs, outputs, wholes)):
        if difference:
            tensor = fusion.outputs()[position]
            what = f"{made.op} at {made.source}" if (made := tensor.producer) else tensor
            found = position, f"{what} differs from its value on one device.\n{difference}"
            break
    return str(min(map(tuple, _from_every_rank(fusion, found)))[1])


def differences(
    fusion: Fusion,
    executor: Executor,
    inputs: Sequence[Any],
    outputs: Sequence[torch.Tensor],
    wholes: Sequence[Any],
) -> Iterator[str]:
    """For each output or update of the executor's latest call, how this rank's part differs from
    the reference's, or "". `wholes` are the inputs as they were before the call."""
    assert executor.latest is not None
    binding, tolerance = executor.latest.binding, tolerance_of(fusion)
    seed = None if binding.seed is None else binding.seed.tensor
    expected = evaluate_reference(fusion, wholes, binding.sizes, seed)
    returned = zip(outputs, output_layouts(executor, len(outputs)), strict=True)
    for tensor, whole in zip(fusion.outputs(), expected, strict=True):
        if (made := tensor.producer) is not None and made.op is ops.ASSIGN:
            target = operands(made)[1]
            own = inputs[fusion.inputs().index(target)]
            layout = layout_of(target) if target.mesh else None
        else:
            own, layout = next(returned)
        if layout is not None and is_held(layout):
            rank = Communicator.instance().rank()
            whole = whole[Region.held(layout, whole.shape, rank, binding.sizes).index(whole.device)]
        yield difference_of(own, whole, tolerance) if is_held(layout) else ""


def _from_every_rank(fusion: Fusion, own: object) -> list[Any]:
    if not any(tensor.mesh for tensor in fusion.tensors()):
        return [own]
    messages = Communicator.instance().control.exchange(json.dumps(own), "to compare results")
    return list(map(json.loads, messages))


def whole_inputs(
    fusion: Fusion, inputs: list[Any], device: torch.device | None, known: KnownSizes = ()
) -> list[Any]:
    """Gathers each input that has a mesh onto every rank."""
    gather, positions = Fusion(fusion.container.fork()), []
    for position, value in enumerate(fusion.inputs()):
        gather.add_input(shard := copy_value(value, gather))
        if isinstance(shard, TensorView) and shard.mesh is not None:
            whole = gather.new_tensor(shard.data_type, shard.extents)
            whole.set_device_mesh(DeviceMesh(range(Communicator.instance().size())))
            gather.append(ops.SET, [shard], [whole], NO_ATTRS, "validate")
            gather.add_output(whole)
            positions.append(position)
    gathered = Executor(gather).run(inputs, known=known) if positions else []
    wholes = dict(zip(positions, gathered, strict=True))
    given = (wholes.get(position, x) for position, x in enumerate(inputs))
    return [x.to(device) if isinstance(x, torch.Tensor) else x for x in given]


def output_layouts(executor: Executor, count: int) -> Sequence[Layout | None]:
    return [sharding._layout for sharding in executor.output_shardings()] or [None] * count


def is_held(layout: Layout | None) -> bool:
    return layout is None or Communicator.instance().rank() in layout.mesh


def tolerance_of(fusion: Fusion) -> float:
    """The coarsest type that a result passes through sets it: about half its digits must match."""
    computed = (x.data_type for x in fusion.tensors() if x.producer is not None)
    dtypes = {TORCH_DTYPES[dtype] for dtype in computed}
    inexact = (dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex)
    epsilon = max((torch.finfo(dtype).eps for dtype in inexact), default=0.0)
    return max(4 * epsilon, math.sqrt(epsilon) / 4)


def difference_of(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> str:
    expected, scale = expected.detach().to(actual.device), 0.0
    if actual.is_floating_point() or actual.is_complex():
        wide = torch.complex128 if actual.is_complex() else torch.float64
        actual, expected = actual.detach().to(wide), expected.to(wide)
        # A sum that cancels keeps the rounding errors of its larger terms.
        finite = expected[expected.isfinite()].abs()
        scale = max(float(finite.mean()), 1.0) if finite.numel() else 1.0
    else:
        tolerance = 0.0
    try:
        torch.testing.assert_close(
            actual,
            expected,
            rtol=tolerance,
            atol=tolerance * scale,
            equal_nan=True,
            check_dtype=False,
        )
    except AssertionError as error:
        return str(error)
    return ""
