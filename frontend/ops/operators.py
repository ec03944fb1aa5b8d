"""`fd.ops`: every kind of op, in one class."""

from __future__ import annotations

from typing import NoReturn

from shardfuse.frontend.ops.attention_ops import AttentionOps
from shardfuse.ir import ops
from shardfuse.ir.graph.tensor_view import TensorView


class Operators(AttentionOps):
    def _refuse_fp4(self, *arguments: object, **named: object) -> NoReturn:
        raise self._error("the fp4 ops are out of scope; use scaled_mm or grouped_mm")

    cutlass_nvfp4_grouped_mm = preprocess_grouped_matmul_input_sf = _refuse_fp4
    nv_block_quantize = nv_grouped_block_quantize = _refuse_fp4

    def _assign(self, value: TensorView, target: TensorView) -> TensorView:
        with self._recording("add_output"):
            if self._tensor(target).producer is not None:
                raise self._error(f"{target} is not an input; alias an input")
            if any(use.op is ops.ASSIGN and use.inputs[1] is target for use in target.consumers):
                raise self._error(f"{target} is already updated; update it once")
            if (self._tensor(value).data_type, value.ndim) != (target.data_type, target.ndim):
                raise self._error(f"{value} must have the dtype and shape of {target}")
            target.is_host_scalar = False  # a copy on the GPU would take the update
            # The copy holds the value when the update must wait for the target's other readers.
            return self._record_tensor(ops.ASSIGN, self._record_tensor(ops.COPY, value), target)
