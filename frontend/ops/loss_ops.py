"""Losses. Written from reductions and gathers, so a sharded class axis sends only statistics."""

from __future__ import annotations

from shardfuse.frontend.ops.attention_ops import AttentionOps
from shardfuse.ir.graph.tensor_view import TensorView


class LossOps(AttentionOps):
    def cross_entropy(
        self,
        input: TensorView,
        target: TensorView,
        ignore_index: int = -100,
        reduction: str = "mean",
    ) -> TensorView:
        """As in torch: the classes are axis 1, or the only axis, and `target` holds indices."""
        dtype = self._floating_type(input)
        if self._indices(target).ndim != input.ndim - 1:
            raise self._error(f"{target} must have one axis less than {input}")
        if reduction not in ("mean", "sum", "none"):
            raise self._error(f"{reduction!r} is not mean, sum or none")
        logits, axis = self.cast(input, dtype.widened), min(1, input.ndim - 1)
        counts = self.ne(target, ignore_index)
        classes = self._kept(self.where(counts, target, 0), [axis])
        picked = self.squeeze(self.take_along_axis(logits, classes, axis), [axis])
        peak = self.max(logits, [axis])
        total = self.sum(self.exp(self.sub(logits, self._kept(peak, [axis]))), [axis])
        loss = self.where(counts, self.add(self.log(total), self.sub(peak, picked)), 0)
        if reduction != "none":
            loss = self.sum(loss)
        if reduction == "mean":
            loss = self.div(loss, self.sum(self.cast(counts, loss.data_type)))
        return self._tensor(self._cast(loss, dtype))
