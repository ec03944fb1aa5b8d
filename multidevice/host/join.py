"""Copies the steps of a stream into one shard."""

from collections.abc import Hashable, Sequence
from functools import lru_cache

import torch

from shardfuse.ir.extent import evaluate, symbol, symbols_of
from shardfuse.ir.graph.layout import Layout, layout_of
from shardfuse.ir.graph.tensor_view import operands, results
from shardfuse.ir.graph.values import Expr
from shardfuse.ir.ops import JOIN_STEP
from shardfuse.ir.ops.attrs import ForeignAttrs
from shardfuse.ir.tiling import cuts_of
from shardfuse.limits import MAX_CHUNKS
from shardfuse.multidevice.resharding.regions import Region


class Join:
    """A ForeignCall. Its layouts have only the axis that is joined.

    For a `join_step`, its operands are the whole and one chunk, and it has no result.
    """

    labels: Sequence[Sequence[Hashable]] = ()

    def __init__(self, expr: Expr, rank: int) -> None:
        axis, (result,) = expr.axis, results(expr)
        self._axis, self._length, self._rank = axis, result.extents[axis], rank
        layouts = map(layout_of, (result, *operands(expr)))
        self._layouts = [Layout(layout.mesh, (layout.axes[axis],)) for layout in layouts]
        sizes = [level.block for layout in self._layouts for level in cuts_of(layout.axes[0])]
        sizes += (level.step for layout in self._layouts for level in layout.streams)
        self._names = sorted(symbols_of(self._length).union(*map(symbols_of, sizes)))
        self._is_one_step = expr.op is JOIN_STEP
        self._runs = lru_cache(maxsize=4 * MAX_CHUNKS)(self._runs_at)

    def as_attrs(self) -> ForeignAttrs:
        return ForeignAttrs(self, tuple(map(symbol, self._names)))

    def __repr__(self) -> str:
        return "join_chunks"

    def __call__(self, chunks: Sequence[torch.Tensor], sizes: Sequence[int]) -> list[torch.Tensor]:
        axis, first = self._axis, chunks[0]
        if self._is_one_step:
            whole, *chunks = chunks
        else:
            length = sum(x.shape[axis] for x in chunks)
            whole = first.new_empty(*first.shape[:axis], length, *first.shape[axis + 1 :])
        for chunk, runs in zip(chunks, self._runs(tuple(sizes)), strict=True):
            pieces = chunk.split_with_sizes(list(map(len, runs)), axis)
            for piece, run in zip(pieces, runs, strict=True):
                whole.narrow(axis, run.start, len(run)).copy_(piece)
        return [] if self._is_one_step else [whole]

    def _runs_at(self, values: tuple[int, ...]) -> list[Sequence[range]]:
        sizes = dict(zip(self._names, values, strict=True))
        shape = [evaluate(self._length, sizes)]
        whole, *chunks = (Region.held(x, shape, self._rank, sizes) for x in self._layouts)
        return [chunk.part_of(whole).axes[0] or [range(0)] for chunk in chunks]
