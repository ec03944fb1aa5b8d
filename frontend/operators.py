"""`fd.ops`: the matrix products, embedding and attention, over the simpler ops."""

from __future__ import annotations

import math

from shardfuse.frontend.index_ops import IndexOps
from shardfuse.frontend.recorder import Operand, atomic, user_line
from shardfuse.ir import ops
from shardfuse.ir.dtypes import DataType, Kind, Number
from shardfuse.ir.shapes import Attrs
from shardfuse.ir.tensor_view import TensorView
from shardfuse.ir.values import Scalar


class Operators(IndexOps):
    def linear(
        self, arg1: TensorView, arg2: TensorView, bias: TensorView | None = None
    ) -> TensorView:
        given = self._of_one_type("linear", arg1, arg2, *([] if bias is None else [bias]))
        if not arg1.ndim or arg2.ndim not in (2, 3) or (bias and bias.ndim != arg2.ndim - 1):
            raise self._error(
                "linear",
                f"{given} must be an input [..., K], a weight [N, K] and perhaps a bias [N]",
            )
        return self._record_tensor(ops.LINEAR, *given)

    def matmul(self, arg1: TensorView, arg2: TensorView) -> TensorView:
        given = self._of_one_type("matmul", arg1, arg2)
        if not arg1.ndim or not arg2.ndim:
            raise self._error(
                "matmul", f"{given} must have at least one axis each; use mul for 0-d"
            )
        return self._record_tensor(ops.MATMUL, *given)

    def embedding_fwd(
        self,
        input: TensorView,
        weight: TensorView,
        padding_idx: Operand | None = None,
        max_norm: Operand | None = None,
        norm_type: Operand | None = None,
        scale_grad_by_freq: Operand | None = None,
        sparse: Operand | None = None,
    ) -> TensorView:
        """Of the options, only `max_norm` and its `norm_type` bear on the forward pass."""
        indices, table = self._tensor(input), self._tensor(weight)
        if indices.data_type.kind is not Kind.INTEGER or table.ndim != 2:
            raise self._error("embedding_fwd", f"{indices} must hold integers, and {table} be 2-D")
        rows = self.index_select(table, indices, 0)
        if max_norm is None:
            return rows
        power = 2.0 if norm_type is None else norm_type
        total = self.sum(self.pow(self.abs(rows), power), [-1], keepdim=True)
        norm = self.pow(total, self.reciprocal(power))
        scale = self.where(
            self.gt(norm, max_norm), self.truediv(max_norm, self.add(norm, 1e-7)), 1.0
        )
        return self._tensor(self._cast(self.mul(rows, scale), table.data_type))

    def sdpfa_fwd(
        self,
        query: TensorView,
        key: TensorView,
        value: TensorView,
        bias: TensorView | None = None,
        mask: TensorView | None = None,
        dropout_p: Operand | None = None,
        is_causal: Operand | None = None,
        scale: Operand | None = None,
    ) -> tuple[TensorView, TensorView, TensorView, TensorView]:
        """Returns the output, the logsumexp, and the seed and offset, which no dropout leaves 0."""
        given = self._of_one_type("sdpfa_fwd", query, key, value, *([] if bias is None else [bias]))
        if not 2 <= query.ndim == key.ndim == value.ndim or not query.data_type.is_floating:
            raise self._error("sdpfa_fwd", f"{given} must be floating [..., H, S, E], of one rank")
        if mask is not None and self._tensor(mask).data_type is not DataType.Bool:
            raise self._error("sdpfa_fwd", f"the mask {mask} must be Bool; pass numbers as bias")
        if dropout_p is not None and self._number(dropout_p) != 0:
            raise self._error("sdpfa_fwd", "dropout is not supported; pass the constant 0, or None")
        if (causal := False if is_causal is None else self._number(is_causal)) is None:
            raise self._error("sdpfa_fwd", "is_causal must be a constant; pass True or False")
        factor = None if scale is None else self._number(scale)
        if scale is not None and (factor is None or factor <= 0):  # torch takes a positive constant
            query, factor = self._tensor(self._cast(self.mul(query, scale), query.data_type)), 1.0
        added = self.where(mask, bias, -math.inf) if mask and bias else mask or bias
        if added is not None and added.ndim > query.ndim:
            raise self._error("sdpfa_fwd", f"{added} has more axes than the scores; squeeze it")
        inputs = [
            query,
            key,
            value,
            *([] if added is None else [self._with_rank(added, query.ndim)]),
        ]
        attrs = Attrs(causal=bool(causal), scale=None if factor is None else float(factor))
        dtypes = [query.data_type, DataType.Float]
        output, logsumexp = self._fusion.record(ops.ATTENTION, inputs, dtypes, user_line(), attrs)
        seed, offset = (self.full(shape, 0, DataType.UInt64) for shape in ([2], []))
        return self._tensor(output), self._tensor(logsumexp), seed, offset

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

    def _of_one_type(self, op: str, *arguments: TensorView) -> list[TensorView]:
        given = list(map(self._tensor, arguments))
        if len({tensor.data_type for tensor in given}) > 1 or given[0].data_type is DataType.Bool:
            raise self._error(op, f"{given} must have one dtype, and not Bool; cast them")
        return given

    def _number(self, operand: Operand) -> Number | None:
        scalar = self._value(operand)
        return (
            scalar.value
            if isinstance(scalar, Scalar) and isinstance(scalar.value, Number)
            else None
        )
