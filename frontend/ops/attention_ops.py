"""Attention, forward and backward.

The kernels take their options as constants. With a `dropout_p` or an `is_causal` that is known only
at run time, attention is therefore spelled out in plain ops.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from shardfuse.frontend.ops.matrix_ops import MatrixOps
from shardfuse.frontend.ops.random_ops import RngState
from shardfuse.frontend.ops.recorder import Operand
from shardfuse.ir import ops
from shardfuse.ir.dtypes import DataType
from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.ir.graph.values import Scalar, Val
from shardfuse.ir.ops.attrs import AttentionAttrs, ReductionAttrs
from shardfuse.ir.ops.dropout_hash import SHIFT, SPREAD, STIR


class AttentionOps(MatrixOps):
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
        """Returns the output, the logsumexp, and the dropout's seed and offset (else 0)."""
        self._check_heads(query, key, value, *([] if bias is None else [bias]))
        if mask is not None and self._tensor(mask).data_type is not DataType.Bool:
            raise self._error(f"the mask {mask} must be Bool; pass numbers as bias")
        added = self.where(mask, bias, -math.inf) if mask and bias else mask or bias
        if added is not None and added.ndim > query.ndim:
            raise self._error(f"{added} has more axes than the scores; squeeze it")
        rng = self._rng_state() if self._drops(dropout_p) else None
        seeds = [] if rng is None else [self._query_seeds(rng, query)]
        if None not in (self._number(dropout_p), self._number(is_causal)):
            scaled, attrs = self._for_torch(query, dropout_p, is_causal, scale)
            masks = [] if added is None else [self._with_rank(added, query.ndim)]
            dtypes, inputs = [query.data_type, DataType.Float], [scaled, key, value, *masks, *seeds]
            output, logsumexp = self._record_several(ops.ATTENTION, inputs, dtypes, attrs)
        else:
            weights, logsumexp = self._weights(query, key, added, is_causal, scale)
            kept = self._dropped(weights, seeds, dropout_p)
            output = self.matmul(self.cast(kept, value.data_type), value)
            output = self._ordered_like(output, query)
        seed, offset = (self.full(shape, 0, DataType.UInt64) for shape in ([2], []))
        if rng is not None:
            seed = self.add(seed, self.cast(rng.seed, DataType.UInt64))
            offset = self.full([], rng.offset, DataType.UInt64)
        return output, logsumexp, seed, offset

    def sdpfa_bwd(
        self,
        grad_output: TensorView,
        query: TensorView,
        key: TensorView,
        value: TensorView,
        output: TensorView,
        logsumexp: TensorView,
        dropout_p: Operand | None,
        is_causal: Operand | None,
        philox_seed: TensorView,
        philox_offset: TensorView,
        scale: Operand | None,
    ) -> tuple[TensorView, TensorView, TensorView]:
        """The gradients of the query, the key and the value."""
        self._check_heads(query, key, value, grad_output, output)
        seeds = []
        if self._drops(dropout_p):
            seed = self.select(philox_seed, 0, 0) if self._tensor(philox_seed).ndim else philox_seed
            seeds.append(self._query_seeds(self._rng_state(seed, philox_offset), query))
        if None not in (self._number(dropout_p), self._number(is_causal)):
            scaled, attrs = self._for_torch(query, dropout_p, is_causal, scale)
            # A Float log-sum-exp is too coarse for Double, whose forward then runs again.
            is_usable = self._tensor(logsumexp).data_type is query.data_type.widened
            saved = [output, logsumexp] * (is_usable and logsumexp.ndim == query.ndim - 1)
            inputs = [scaled, key, value, grad_output, *saved, *seeds]
            dtypes = [query.data_type] * 3
            of_query, of_key, of_value = self._record_several(
                ops.ATTENTION_BACKWARD, inputs, dtypes, attrs
            )
            if scaled is not query:
                of_query = self._ordered_like(self._times(of_query, scale), query)
            return of_query, of_key, of_value
        weights, _ = self._weights(query, key, None, is_causal, scale)
        of_kept = self._products(grad_output, value)
        of_weights = self._dropped(of_kept, seeds, dropout_p)
        mean = self.sum(self.mul(of_weights, weights), [-1], True)
        of_scaled = self.mul(weights, self.sub(of_weights, mean))
        of_scores = self.mul(of_scaled, self._scale(query, scale))
        kept = self._dropped(weights, seeds, dropout_p)
        of_scores, kept = (self.cast(x, query.data_type) for x in (of_scores, kept))
        return (
            self._ordered_like(self.matmul(of_scores, key), query),
            self._ordered_like(self.matmul(self._transposed(of_scores), query), key),
            self._ordered_like(self.matmul(self._transposed(kept), grad_output), value),
        )

    def _check_heads(self, query: TensorView, *others: TensorView) -> None:
        given = self._of_one_type(query, *others)
        if {x.ndim for x in given[:3]} != {max(query.ndim, 2)} or not query.data_type.is_floating:
            raise self._error(f"{given} must be floating [..., H, S, E], of one rank")

    def _drops(self, dropout_p: Operand | None) -> bool:
        if (chance := self._number(dropout_p)) is not None and not 0 <= chance <= 1:
            raise self._error(f"dropout_p is {chance}; give a chance from 0 to 1")
        return chance != 0

    def _for_torch(
        self,
        query: TensorView,
        dropout_p: Operand | None,
        is_causal: Operand | None,
        scale: Operand | None,
    ) -> tuple[TensorView, AttentionAttrs]:
        """torch takes a positive constant as the scale. Any other goes into the query."""
        chance, factor = float(self._number(dropout_p) or 0), self._number(scale)
        attrs = AttentionAttrs(causal=bool(self._number(is_causal)), dropout=chance)
        if scale is None:
            return query, attrs
        if factor is not None and factor > 0:
            return query, replace(attrs, scale=float(factor))
        return self._ordered_like(self._times(query, scale), query), replace(attrs, scale=1.0)

    def _query_seeds(self, rng: RngState, query: TensorView) -> TensorView:
        """One for each query, so that what is dropped does not depend on the sharding."""
        indices = self._flat_indices(query.extents[:-1])
        return self._tensor(self._pointwise(ops.PHILOX, DataType.Int, *rng, indices))

    def _weights(
        self,
        query: TensorView,
        key: TensorView,
        added: TensorView | None,
        is_causal: Operand | None,
        scale: Operand | None,
    ) -> tuple[TensorView, TensorView]:
        """The softmax of the scores, and its logsumexp. A query that sees no key has no weights."""
        scores = self.mul(self._products(query, key), self._scale(query, scale))
        if added is not None:
            is_mask = added.data_type is DataType.Bool
            scores = self.where(added, scores, -math.inf) if is_mask else self.add(scores, added)
        if is_causal is not None and self._number(is_causal) != 0:
            is_later = self.gt(self._positions(scores, -1), self._positions(scores, -2))
            scores = self.where(self.logical_and(is_later, is_causal), -math.inf, scores)
        axes = (scores.ndim - 1,)
        peak = self._record_tensor(ops.MAX, scores, attrs=ReductionAttrs(axes))
        peak = self.where(self.eq(peak, -math.inf), 0, peak)
        weights = self.exp(self.sub(scores, self._keep_dims(peak, axes)))
        total = self.sum(weights, axes)
        divisor = self._keep_dims(self.where(self.eq(total, 0), 1, total), axes)
        softmax = self.div(weights, divisor)
        return softmax, self.cast(self.add(self.log(total), peak), DataType.Float)

    def _dropped(
        self, weights: TensorView, seeds: Sequence[TensorView], dropout_p: Operand | None
    ) -> TensorView:
        """By dropout_hash.py, as the kernels do."""
        if not seeds or dropout_p is None:
            return weights

        def times(left: Operand, right: Operand) -> Val:
            """Wraps round at 32 bits."""
            wide = (self.cast(self._value(x), DataType.Int) for x in (left, right))
            return self._value(self.cast(self.mul(*wide), DataType.Int32))

        def stirred(bits: Operand) -> Val:
            return times(self.bitwise_xor(bits, self.bitwise_right_shift(bits, SHIFT)), STIR)

        seed = self._keep_dims(seeds[0], (weights.ndim - 1,))
        keys = stirred(times(self._positions(weights, -1), SPREAD))
        odd = self.bitwise_or(self.bitwise_right_shift(seed, 32), 1)
        draws = stirred(times(self.bitwise_xor(keys, self.cast(seed, DataType.Int32)), odd))
        unit = self.add(self.mul(self.cast(draws, DataType.Double), 2.0**-32), 0.5)
        scaled = self.div(weights, self.sub(1.0, dropout_p))
        return self._tensor(self.where(self.ge(unit, dropout_p), scaled, 0))

    def _products(self, rows: TensorView, others: TensorView) -> TensorView:
        """Of each row with each other row. A half type would round the scores too coarsely."""
        rows, others = (self.cast(x, x.data_type.widened) for x in (rows, others))
        return self.matmul(rows, self._transposed(others))

    def _scale(self, query: TensorView, scale: Operand | None) -> Operand:
        if scale is not None:
            return scale
        return self._value(self.rsqrt(self.cast(self.maximum(query.size(-1), 1), DataType.Double)))

    def _times(self, tensor: TensorView, scale: Operand | None) -> TensorView:
        product = self.mul(tensor, self._scale(tensor, scale))
        return self._tensor(self._cast(product, tensor.data_type))

    def _transposed(self, tensor: TensorView) -> TensorView:
        return self.permute(tensor, [*range(tensor.ndim - 2), -1, -2])

    def _ordered_like(self, tensor: TensorView, model: TensorView) -> TensorView:
        return self._record_tensor(ops.ORDERED_COPY, tensor, model, shape=tensor.extents)

    def _number(self, operand: Operand | None) -> float | None:
        """A constant's value. An option that is left out is 0."""
        scalar = self._value(0 if operand is None else operand)
        value = scalar.value if isinstance(scalar, Scalar) else None
        return value if isinstance(value, int | float) else None
