"""Checks a call's results against references, or against torch run op by op on whole tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardfuse.errors import ShardfuseError
from shardfuse.frontend.checking import (
    difference_of,
    is_held,
    layouts_of,
    tolerance_of,
    whole_inputs,
)
from shardfuse.frontend.nvfuser.executor_cache import FusionExecutorCache
from shardfuse.ir import ops
from shardfuse.ir.graph.layout import Layout, layout_of
from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.launch.communicator import Communicator
from shardfuse.multidevice.execution.arguments import ArgumentReader
from shardfuse.multidevice.resharding.regions import Region
from shardfuse.runtime.reference.evaluate import evaluate_reference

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
    layouts, tolerance = _output_layouts(fec), tolerance_of(fec.fusion())
    for position, (output, reference) in enumerate(zip(outputs, references, strict=True)):
        if is_held(layouts[position]):
            _compare(f"output {position}", output, reference, tolerance)
    return outputs


def validate_op_by_op(
    fec: FusionExecutorCache, execute: Execute, inputs: Sequence[Any]
) -> list[torch.Tensor]:
    fusion = fec.fusion()
    originals = [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in inputs]
    with torch.random.fork_rng(devices=[]):  # the reference must draw the same seed
        outputs = execute()
    returned = iter(zip(outputs, _output_layouts(fec), strict=True))
    device = next((x.device for x in [*outputs, *inputs] if isinstance(x, torch.Tensor)), None)
    wholes = evaluate_reference(fusion, whole_inputs(fusion, originals, device))
    tolerance = tolerance_of(fusion)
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
            subject, (actual, layout) = f"output {tensor.name}", next(returned)
        if layout is not None and is_held(layout):
            rank = Communicator.instance().rank()
            sizes = ArgumentReader(fusion, rank).read(inputs).sizes
            whole = whole[Region.held(layout, whole.shape, rank, sizes).index(whole.device)]
        if is_held(layout):
            _compare(subject, actual, whole, tolerance)
    return outputs


def _output_layouts(fec: FusionExecutorCache) -> Sequence[Layout | None]:
    return layouts_of(fec.get_output_shardings(), len(fec.fusion().returned()))


def _compare(subject: str, actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    if difference := difference_of(actual, expected, tolerance):
        raise ShardfuseError(
            f"{subject} differs from its reference; fd.repro_script_for(inputs) writes a script "
            f"that repeats the call.\n{difference}"
        )
