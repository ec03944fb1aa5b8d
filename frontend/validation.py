"""Checks a call's results against references, or against torch run op by op on whole tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardfuse.errors import ShardfuseError
from shardfuse.frontend.executor_cache import FusionExecutorCache
from shardfuse.ir import ops
from shardfuse.ir.fusion import NO_ATTRS, Fusion
from shardfuse.ir.layout import Layout, layout_of
from shardfuse.ir.mesh import DeviceMesh
from shardfuse.ir.rewrite import copy_value
from shardfuse.ir.tensor_view import TensorView
from shardfuse.launch.communicator import Communicator
from shardfuse.multidevice.arguments import read_arguments, size_symbols
from shardfuse.multidevice.executor import Executor
from shardfuse.multidevice.regions import Region
from shardfuse.runtime.reference import evaluate_reference
from shardfuse.runtime.torch_types import TORCH_DTYPES

Execute = Callable[[], list[torch.Tensor]]


def validate_against(
    fec: FusionExecutorCache, execute: Execute, references: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """The references are this rank's shards."""
    outputs = execute()
    if len(references) != len(outputs):
        raise ShardfuseError(
            f"the fusion returned {len(outputs)} outputs, but {len(references)} references were "
            "given; pass one for each"
        )
    layouts, tolerance = _output_layouts(fec), _tolerance(fec.fusion())
    for position, (output, reference) in enumerate(zip(outputs, references, strict=True)):
        if _is_held(layouts[position]):
            _compare(f"output {position}", output, reference, tolerance)
    return outputs


def validate_op_by_op(
    fec: FusionExecutorCache, execute: Execute, inputs: Sequence[Any]
) -> list[torch.Tensor]:
    fusion = fec.fusion()
    originals = [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in inputs]
    with torch.random.fork_rng(devices=[]):  # the reference must draw the same seed
        outputs = execute()
    results = iter(zip(outputs, _output_layouts(fec), strict=True))
    device = next((x.device for x in [*outputs, *inputs] if isinstance(x, torch.Tensor)), None)
    wholes = evaluate_reference(fusion, _whole_inputs(fusion, originals, device))
    tolerance = _tolerance(fusion)
    for tensor, whole in zip(fusion.outputs(), wholes, strict=True):
        if tensor.producer is not None and tensor.producer.op is ops.ASSIGN:
            target = tensor.producer.inputs[1]
            assert isinstance(target, TensorView)
            actual = inputs[position := fusion.inputs().index(target)]
            subject, layout = (
                f"updated input {position}",
                layout_of(target) if target.mesh else None,
            )
        else:
            subject, (actual, layout) = f"output {tensor.name}", next(results)
        if layout is not None and _is_held(layout):
            rank = Communicator.instance().rank()
            sizes = read_arguments(fusion, inputs, rank, size_symbols(fusion)).sizes
            whole = whole[Region.held(layout, whole.shape, rank, sizes).index(whole.device)]
        if _is_held(layout):
            _compare(subject, actual, whole, tolerance)
    return outputs


def _whole_inputs(fusion: Fusion, inputs: list[Any], device: torch.device | None) -> list[Any]:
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
    wholes = dict(zip(positions, Executor(gather).run(inputs) if positions else [], strict=True))
    given = (wholes.get(position, x) for position, x in enumerate(inputs))
    return [x.to(device) if isinstance(x, torch.Tensor) else x for x in given]


def _output_layouts(fec: FusionExecutorCache) -> Sequence[Layout | None]:
    layouts = [sharding._layout for sharding in fec.get_output_shardings()]
    return layouts or [None] * len(fec.fusion().returned())


def _is_held(layout: Layout | None) -> bool:
    return layout is None or Communicator.instance().rank() in layout.mesh


def _tolerance(fusion: Fusion) -> float:
    """The coarsest type that a result passes through sets it: about half its digits must match."""
    computed = (x.data_type for x in fusion.tensors() if x.producer is not None)
    dtypes = {TORCH_DTYPES[dtype] for dtype in computed}
    inexact = (dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex)
    epsilon = max((torch.finfo(dtype).eps for dtype in inexact), default=0.0)
    return max(4 * epsilon, math.sqrt(epsilon) / 4)


def _compare(subject: str, actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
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
        raise ShardfuseError(
            f"{subject} differs from its reference; fd.repro_script_for(inputs) writes a script "
            f"that repeats the call.\n{error}"
        ) from None
