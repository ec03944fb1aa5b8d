"""Matrix products."""

from __future__ import annotations

from typing import Any

from shardfuse.frontend.ops.random_ops import RandomOps
from shardfuse.frontend.ops.recorder import Operand, check_dtype
from shardfuse.ir import ops
from shardfuse.ir.dtypes import DataType
from shardfuse.ir.graph.tensor_view import TensorView

# nvFuser's other two results are the scales of a block-quantized output.
Scaled = tuple[TensorView, None, None]


class MatrixOps(RandomOps):
    def linear(
        self, arg1: TensorView, arg2: TensorView, bias: TensorView | None = None
    ) -> TensorView:
        given = self._of_one_type(arg1, arg2, *([] if bias is None else [bias]))
        if not arg1.ndim or arg2.ndim not in (2, 3) or (bias and bias.ndim != arg2.ndim - 1):
            raise self._error(
                f"{given} must be an input [..., K], a weight [N, K] and perhaps a bias [N]"
            )
        return self._record_tensor(ops.LINEAR, *given)

    def matmul(self, arg1: TensorView, arg2: TensorView) -> TensorView:
        given = self._of_one_type(arg1, arg2)
        if not arg1.ndim or not arg2.ndim:
            raise self._error(f"{given} must have at least one axis each; use mul for 0-d")
        return self._record_tensor(ops.MATMUL, *given)

    def scaled_mm(
        self,
        mat1: TensorView,
        mat2: TensorView,
        scale1: TensorView,
        scale2: TensorView,
        alpha: Operand | None = None,
        bias: TensorView | None = None,
        beta: Operand | None = None,
        dtype: DataType = DataType.BFloat16,
    ) -> Scaled:
        """alpha * (mat1 * scale1) @ (mat2 * scale2) + beta * bias, computed in Float."""
        product = self.matmul(self._scaled(mat1, scale1), self._scaled(mat2, scale2))
        return self._finished(product, alpha, bias, beta, dtype)

    def grouped_mm(
        self,
        mat1: TensorView,
        mat2: TensorView,
        offsets: TensorView,
        scale1: TensorView | None = None,
        scale2: TensorView | None = None,
        alpha: Operand | None = None,
        bias: TensorView | None = None,
        beta: Operand | None = None,
        dtype: DataType = DataType.BFloat16,
    ) -> Any:
        """[M, K] x [G, K, N] groups rows, [G, M, K] x [K, N] columns, and [M, K] x [K, N] K.

        `offsets` has each group's end. With scales, it takes and returns what `scaled_mm` does.
        """
        ranks = (self._tensor(mat1).ndim, self._tensor(mat2).ndim)
        if ranks not in ((2, 3), (3, 2), (2, 2)) or self._indices(offsets).ndim != 1:
            raise self._error(
                f"{mat1} and {mat2} must be matrices (one may be a stack), and {offsets} 1-D"
            )
        if scale1 is None or scale2 is None:
            if any(extra is not None for extra in (scale1, scale2, alpha, bias, beta)):
                raise self._error("give both scales, or only the first three arguments")
            given = [*self._of_one_type(mat1, mat2), offsets]
            return self._record(ops.GROUPED_MM, given, mat1.data_type)
        if ranks == (2, 2):  # each group has scales of its own, which do not vary along K
            product = self.grouped_mm(self._scaled(mat1, 1), self._scaled(mat2, 1), offsets)
            product = self._scaled(self._scaled(product, scale1), scale2)
        else:
            product = self.grouped_mm(
                self._scaled(mat1, scale1), self._scaled(mat2, scale2), offsets
            )
        return self._finished(product, alpha, bias, beta, dtype)

    def _scaled(self, matrix: TensorView, scale: Operand) -> TensorView:
        """A scale broadcasts, so it may be one for the tensor, for each row, or for each column."""
        factors = (self.cast(self._real(x), DataType.Float) for x in (matrix, scale))
        return self._tensor(self.mul(*factors))

    def _finished(
        self,
        product: TensorView,
        alpha: Operand | None,
        bias: TensorView | None,
        beta: Operand | None,
        dtype: DataType,
    ) -> Scaled:
        if alpha is not None:
            product = self._scaled(product, alpha)
        if bias is not None:
            product = self.add(product, self._scaled(bias, 1 if beta is None else beta))
        return self.cast(product, check_dtype(dtype)), None, None

    def _of_one_type(self, *arguments: TensorView) -> list[TensorView]:
        given = list(map(self._tensor, arguments))
        if len({tensor.data_type for tensor in given}) > 1 or given[0].data_type is DataType.Bool:
            raise self._error(f"{given} must have one dtype, and not Bool; cast them")
        if given[0].data_type.is_float8:
            self._refuse(given[0], "cast it, or give it scales in scaled_mm or grouped_mm")
        if given[0].data_type is DataType.UInt64:
            self._refuse(given[0], "cast it to Int")
        return given
