"""`fd.ops`: every kind of op, in one class."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

from shardfuse.frontend.ops.loss_ops import LossOps
from shardfuse.frontend.ops.recorder import atomic
from shardfuse.ir import ops
from shardfuse.ir.graph.tensor_view import TensorView


def _fp4(name: str) -> Callable[..., NoReturn]:
    def method(self: Operators, *arguments: object, **named: object) -> NoReturn:
        raise self._error(name, "the fp4 ops are out of scope; use scaled_mm or grouped_mm")

    return method


class Operators(LossOps):
    cutlass_nvfp4_grouped_mm = _fp4("cutlass_nvfp4_grouped_mm")
    nv_block_quantize = _fp4("nv_block_quantize")
    nv_grouped_block_quantize = _fp4("nv_grouped_block_quantize")
    preprocess_grouped_matmul_input_sf = _fp4("preprocess_grouped_matmul_input_sf")

    @atomic
    def _assign(self, value: TensorView, target: TensorView) -> TensorView:
        if self._tensor(target).producer is not None:
            raise self._error("add_output", f"{target} is not an input; alias an input")
        if any(use.op is ops.ASSIGN and use.inputs[1] is target for use in target.consumers):
            raise self._error("add_output", f"{target} is already updated; update it once")
        if (self._tensor(value).data_type, value.ndim) != (target.data_type, target.ndim):
            raise self._error("add_output", f"{value} must have the dtype and shape of {target}")
        target.is_host_scalar = False  # a copy on the GPU would take the update
        # The copy holds the value when the update must wait for the target's other readers.
        return self._record_tensor(ops.ASSIGN, self._record_tensor(ops.COPY, value), target)
