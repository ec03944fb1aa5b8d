"""Ops that take indices from a tensor. An index outside its axis is an error when it is met."""

from __future__ import annotations

from shardfuse.frontend.ops.recorder import Operand, Size
from shardfuse.frontend.ops.reduction_ops import ReductionOps
from shardfuse.ir import ops
from shardfuse.ir.dtypes import DataType, Kind
from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.ir.graph.values import Scalar
from shardfuse.ir.ops.attrs import IndexAttrs


class IndexOps(ReductionOps):
    def index_select(self, arg: TensorView, index: TensorView, dim: int) -> TensorView:
        """The axes of `index` take the place of axis `dim`. As in torch, a 0-d one leaves a 1."""
        return self._picked(arg, self._with_rank(self._tensor(index), 1), dim)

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
            raise self._error(f"{indices} must hold integers, and {table} be 2-D")
        rows = self._picked(table, indices, 0)
        if max_norm is None:
            return rows
        power = 2.0 if norm_type is None else norm_type
        total = self.sum(self.pow(self.abs(rows), power), [-1], keepdim=True)
        norm = self.pow(total, self.reciprocal(power))
        scale = self.where(
            self.gt(norm, max_norm), self.truediv(max_norm, self.add(norm, 1e-7)), 1.0
        )
        return self._tensor(self._cast(self.mul(rows, scale), table.data_type))

    def select(self, arg: TensorView, index: Size, dim: int) -> TensorView:
        """Entry `index` of axis `dim`, which goes. A negative index counts from the end."""
        tensor, scalar = self._tensor(arg), self._value(index)
        axis = self._axis(dim, tensor.ndim)
        if not isinstance(scalar, Scalar) or scalar.data_type.kind is not Kind.INTEGER:
            raise TypeError(f"select takes an integer scalar as its index, not {scalar}")
        if not isinstance(scalar.value, int):  # as data, a new value needs no new plan
            place = self.where(self.lt(scalar, 0), self.add(scalar, tensor.size(axis)), scalar)
            return self._picked(tensor, self.full([], place, DataType.Int), axis)
        starts: list[Size] = [0] * tensor.ndim
        ends: list[Size] = list(tensor.shape())
        starts[axis] = scalar if scalar.value >= 0 else self.add(scalar, tensor.size(axis))
        ends[axis] = self.add(starts[axis], 1)
        return self.squeeze(self.slice(tensor, starts, ends, manual_normalization=True), [axis])

    def gather(self, arg: TensorView, index: TensorView, dim: int) -> TensorView:
        axis = self._shared_axis(dim, arg, index)
        source = self._trimmed(arg, index, keep=axis)
        return self._record_tensor(ops.GATHER, self._indices(index), source, attrs=IndexAttrs(axis))

    def take_along_axis(self, arg: TensorView, index: TensorView, dim: int) -> TensorView:
        """As gather, but the other axes broadcast."""
        axis = self._shared_axis(dim, arg, index)

        def expanded_like(tensor: TensorView, other: TensorView) -> TensorView:
            sizes = zip(tensor.extents, other.shape(), strict=True)
            return self.expand(
                tensor, [n if own == 1 and a != axis else -1 for a, (own, n) in enumerate(sizes)]
            )

        inputs = expanded_like(self._indices(index), arg), expanded_like(arg, index)
        return self._record_tensor(ops.GATHER, *inputs, attrs=IndexAttrs(axis))

    def scatter(self, arg: TensorView, index: TensorView, src: Operand, dim: int) -> TensorView:
        """`arg`, with each element of `src` put where `index` says along `dim`."""
        if not isinstance(src, TensorView):
            src = self.full(self._tensor(index).shape(), src, self._tensor(arg).data_type)
        axis = self._shared_axis(dim, arg, index, src)
        if src.data_type is not arg.data_type:
            raise self._error(f"{arg} and {src} must have one dtype; cast one")
        return self._scattered(ops.SCATTER, arg, index, src, axis)

    def scatter_add(
        self, arg: TensorView, index: TensorView, src: TensorView, dim: int
    ) -> TensorView:
        """`arg`, with each element of `src` added where `index` says along `dim`."""
        axis = self._shared_axis(dim, arg, index, src)
        if src.data_type is not arg.data_type:
            raise self._error(f"{arg} and {src} must have one dtype; cast one")
        if arg.data_type is DataType.Bool:
            self._refuse(arg, "cast to an integer type first")
        wide = DataType.Int32 if arg.data_type.is_small_integer else arg.data_type.widened
        start, updates = (self.cast(x, wide) for x in (arg, src))
        total = self._scattered(ops.SCATTER_ADD, start, index, updates, axis)
        return self._tensor(self._cast(total, arg.data_type))

    def segment_sum(
        self, data: TensorView, segment_ids: TensorView, num_segments: Size
    ) -> TensorView:
        """Row `k` is the sum of the rows of `data` whose id is `k`. The ids may be in any order."""
        if self._tensor(segment_ids).ndim != 1 or not self._tensor(data).ndim:
            raise self._error(f"{segment_ids} must have one id for each row of {data}")
        self._require_equal(
            "the numbers of ids and of rows", segment_ids.extents[0], data.extents[0]
        )
        rows = self.cast(data, data.data_type.widened)  # Float8_e8m0fnu has no zero
        zeros = self.full([num_segments, *data.shape()[1:]], 0, rows.data_type)
        ids = self.broadcast_in_dim(segment_ids, data.shape(), [0])
        return self._tensor(self._cast(self.scatter_add(zeros, ids, rows, 0), data.data_type))

    def one_hot(self, arg: TensorView, num_classes: Size) -> TensorView:
        indices, classes = self._indices(arg), self._shape([num_classes])
        return self._tensor(
            self._record(ops.ONE_HOT, [indices], DataType.Int, shape=indices.extents + classes)
        )

    def cross_entropy(
        self,
        input: TensorView,
        target: TensorView,
        ignore_index: int = -100,
        reduction: str = "mean",
    ) -> TensorView:
        """As in torch: the classes are axis 1, or the only axis, and `target` holds indices.

        It is made of reductions and gathers, so a sharded class axis sends only statistics.
        """
        dtype = self._floating_type(input)
        if self._indices(target).ndim != input.ndim - 1:
            raise self._error(f"{target} must have one axis less than {input}")
        if reduction not in ("mean", "sum", "none"):
            raise self._error(f"{reduction!r} is not mean, sum or none")
        logits, axis = self.cast(input, dtype.widened), min(1, input.ndim - 1)
        counts = self.ne(target, ignore_index)
        classes = self._keep_dims(self.where(counts, target, 0), [axis])
        picked = self.squeeze(self.take_along_axis(logits, classes, axis), [axis])
        peak = self.max(logits, [axis])
        total = self.sum(self.exp(self.sub(logits, self._keep_dims(peak, [axis]))), [axis])
        loss = self.where(counts, self.add(self.log(total), self.sub(peak, picked)), 0)
        if reduction != "none":
            loss = self.sum(loss)
        if reduction == "mean":
            loss = self.div(loss, self.sum(self.cast(counts, loss.data_type)))
        return self._tensor(self._cast(loss, dtype))

    def csr_gather(self, indptr: TensorView, indices: TensorView, dense: TensorView) -> TensorView:
        """The elements of the matrix `dense` at the entries of a CSR pattern."""
        rows = self._csr_rows(indptr, self._indices(indices))
        if self._tensor(dense).ndim != 2:
            raise self._error(f"{dense} must be a matrix")
        self._require_equal("the numbers of rows", indptr.extents[0] - 1, dense.extents[0])
        width, indices = dense.size(1), self.cast(indices, DataType.Int)
        is_column = self.logical_and(self.ge(indices, 0), self.lt(indices, width))
        flat = self.where(is_column, self.add(self.mul(rows, width), indices), -1)
        return self.index_select(self.reshape(dense, [self.mul(dense.size(0), width)]), flat, 0)

    def csr_row_sum(self, indptr: TensorView, values: TensorView) -> TensorView:
        rows = self._csr_rows(indptr, values)
        return self.segment_sum(values, rows, self.sub(indptr.size(0), 1))

    def _picked(self, arg: TensorView, index: TensorView, dim: int) -> TensorView:
        attrs = IndexAttrs(self._axis(dim, self._tensor(arg).ndim))
        return self._record_tensor(ops.INDEX_SELECT, self._indices(index), arg, attrs=attrs)

    def _scattered(
        self, op: ops.Op, start: TensorView, index: TensorView, src: TensorView, axis: int
    ) -> TensorView:
        given = self._indices(index), self._trimmed(src, index), start
        return self._record_tensor(op, *given, attrs=IndexAttrs(axis))

    def _csr_rows(self, indptr: TensorView, entries: TensorView) -> TensorView:
        if self._indices(indptr).ndim != 1 or self._tensor(entries).ndim != 1:
            raise self._error(f"{indptr} and {entries} must have one axis each")
        return self._tensor(
            self._record(ops.CSR_ROWS, [indptr], DataType.Int, shape=entries.extents)
        )

    def _indices(self, index: TensorView) -> TensorView:
        if self._tensor(index).data_type.kind is not Kind.INTEGER:
            raise self._error(f"{index} must hold integers; cast it")
        return index

    def _shared_axis(self, dim: int, *given: TensorView) -> int:
        if len({self._tensor(tensor).ndim for tensor in given}) > 1:
            raise self._error(f"{list(given)} must have the same number of axes")
        return self._axis(dim, given[0].ndim)

    def _trimmed(
        self, tensor: TensorView, index: TensorView, keep: int | None = None
    ) -> TensorView:
        """As in torch, only the corner that the indices cover takes part."""
        ends = [(tensor if axis == keep else index).size(axis) for axis in range(tensor.ndim)]
        return self.slice(tensor, [0] * tensor.ndim, ends, manual_normalization=True)
