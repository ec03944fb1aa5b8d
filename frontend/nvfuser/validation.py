"""Checks a call's results against references, or against torch run op by op on whole tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardfuse.errors import ShardfuseError
from shardfuse.frontend.checking import (
    difference_of,
    differences,
    is_held,
    output_layouts,
    tolerance_of,
    whole_inputs,
)
from shardfuse.frontend.nvfuser.executor_cache import FusionExecutorCache
from shardfuse.ir import ops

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
    assert fec._latest is not None
    layouts, tolerance = output_layouts(fec._latest, len(outputs)), tolerance_of(fec.fusion())
    for position, (output, reference) in enumerate(zip(outputs, references, strict=True)):
        if is_held(layouts[position]):
            _refuse(f"output {position}", difference_of(output, reference, tolerance))
    return outputs


def validate_op_by_op(
    fec: FusionExecutorCache, execute: Execute, inputs: Sequence[Any]
) -> list[torch.Tensor]:
    fusion = fec.fusion()
    originals = [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in inputs]
    outputs = execute()
    assert fec._latest is not None
    device = next((x.device for x in [*outputs, *inputs] if isinstance(x, torch.Tensor)), None)
    wholes = whole_inputs(fusion, originals, device)
    found = differences(fusion, fec._latest, inputs, outputs, wholes)
    for tensor, difference in zip(fusion.outputs(), found, strict=True):
        subject = f"output {tensor.name}"
        if tensor.producer is not None and tensor.producer.op is ops.ASSIGN:
            subject = f"updated input {fusion.inputs().index(tensor.producer.inputs[1])}"
        _refuse(subject, difference)
    return outputs


def _refuse(subject: str, difference: str) -> None:
    if difference:
        raise ShardfuseError(
            f"{subject} differs from its reference; fd.repro_script_for(inputs) writes a script "
            f"that repeats the call.\n{difference}"
        )
