"""A picture of which rank holds which part of a tensor: text in a terminal, HTML in a notebook."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from html import escape

import torch

from shardfuse.errors import ShardingError
from shardfuse.ir.graph.layout import Layout, check_sharding, layout_at
from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.multidevice.resharding.regions import Region

_MOST_ROWS, _MOST_COLUMNS, _MOST_RUNS = 16, 8, 4

# A window of one axis that no shard ends in, and the ranks that hold it.
Band = tuple[range, frozenset[int]]


def show_sharding(tensor: TensorView | torch.Tensor, shape: Sequence[int] | None = None) -> Picture:
    """Print the result, or leave it at the end of a cell. A size of -1 needs the `shape`."""
    if not isinstance(tensor, TensorView):
        # A ShardedTensor, whose class is in a layer above this one.
        if (distribution := getattr(tensor, "_distribution", None)) is None:
            raise TypeError(f"expected a ShardedTensor or TensorView, not {type(tensor).__name__}")
        return Picture(distribution.layout, tuple(tensor.shape))
    if tensor.mesh is None:
        raise ShardingError(f"{tensor} has no mesh to draw; call set_device_mesh on it first")
    check_sharding(tensor)
    given = tensor.extents if shape is None else tuple(shape)
    sizes = tuple(n for n in given if isinstance(n, int) and n >= 0)
    pairs = zip(tensor.extents, sizes, strict=False)
    fits = len(given) == len(sizes) == tensor.ndim
    if not fits or any(isinstance(n, int) and n != size for n, size in pairs):
        raise ShardingError(
            f"{tensor.name} has the global shape {list(tensor.extents)}; pass a shape that fits, "
            "with a number for each size"
        )
    return Picture(layout_at(tensor, sizes), sizes)


class Picture:
    """The last axis, or else the last sharded one, runs across. The others run down."""

    def __init__(self, layout: Layout, shape: tuple[int, ...]) -> None:
        held = {rank: Region.held(layout, shape, rank, {}) for rank in layout.mesh.ranks}
        holders = frozenset(rank for rank, region in held.items() if region.count)
        bands = [_bands({r: held[r].axes[axis] for r in holders}) for axis in range(len(shape))]
        cut = [axis for axis, found in enumerate(bands) if len(found) > 1]
        across = cut[-1] if len(shape) > 2 and cut else len(shape) - 1
        down = [found for axis, found in enumerate(bands) if axis != across]
        columns = bands[across] if shape else [(range(1), holders)]

        def label(row: Sequence[Band]) -> str:
            spans = [_span(span) for span, _ in row]
            if len(spans) > 1:
                spans.insert(across, "*")
            return ", ".join(spans)

        def cells(row: Sequence[Band]) -> list[frozenset[int]]:
            in_row = holders.intersection(*(ranks for _, ranks in row))
            return [in_row & ranks for _, ranks in columns[:_MOST_COLUMNS]]

        mesh = dict(zip(layout.mesh.names, layout.mesh.shape, strict=True))
        self._title = f"Ranks that hold {list(shape)}, sharded as {layout} over {mesh}"
        self._heads = [_span(span) if shape else "" for span, _ in columns[:_MOST_COLUMNS]]
        shown = itertools.islice(itertools.product(*down), _MOST_ROWS if holders else 0)
        self._rows = [(label(row), cells(row)) for row in shown]
        rows, self._notes = math.prod(map(len, down)), []
        if rows > _MOST_ROWS or len(columns) > _MOST_COLUMNS:
            self._notes.append(f"This is the first corner of {rows} x {len(columns)} parts.")
        if empty := held.keys() - holders:
            self._notes.append(f"With nothing: {_runs(empty)}")

    def __repr__(self) -> str:
        cells = [[_runs(ranks) for ranks in row] for _, row in self._rows]
        widths = [max(map(len, column)) + 2 for column in zip(self._heads, *cells, strict=True)]
        margin = max((len(label) for label, _ in self._rows), default=0)

        def line(label: str, texts: Sequence[str], bar: str) -> str:
            middle = bar.join(map(str.center, texts, widths))
            return f"{label:>{margin}} {bar}{middle}{bar}".rstrip()

        def rule(left: str, cross: str, right: str) -> str:
            return f"{'':{margin}} {left}{cross.join('─' * width for width in widths)}{right}"

        rows = (line(label, row, "│") for (label, _), row in zip(self._rows, cells, strict=True))
        body = f"\n{rule(*'├┼┤')}\n".join(rows)
        grid = [line("", self._heads, " "), rule(*"┌┬┐"), body, rule(*"└┴┘")] if cells else []
        return "\n".join([self._title, *grid, *self._notes])

    def _repr_html_(self) -> str:
        def cell(ranks: frozenset[int]) -> str:
            colour = f"hsl({(210 + 137 * min(ranks)) % 360} 70% 82%)"
            style = f"background:{colour};color:#111;padding:1em 2em;border:2px solid #fff"
            return f'<td style="{style};text-align:center">{_runs(ranks)}</td>'

        heads = "".join(f'<th style="text-align:center">{head}</th>' for head in self._heads)
        rows = (f"<tr><th>{name}</th>{''.join(map(cell, row))}</tr>" for name, row in self._rows)
        return (
            f"<div>{escape(self._title)}<table><tr><th></th>{heads}</tr>{''.join(rows)}</table>"
            f"{'<br>'.join(self._notes)}</div>"
        )


def _bands(held: dict[int, tuple[range, ...]]) -> list[Band]:
    alike: dict[tuple[range, ...], set[int]] = {}
    for rank, spans in held.items():
        alike.setdefault(spans, set()).add(rank)
    cuts = sorted({end for spans in alike for span in spans for end in (span.start, span.stop)})
    places = {cut: place for place, cut in enumerate(cuts)}
    owners: list[frozenset[int]] = [frozenset()] * (len(cuts) - 1)
    for spans, ranks in alike.items():
        for span in spans:
            for n in range(places[span.start], places[span.stop]):
                owners[n] |= ranks
    return list(zip(itertools.starmap(range, itertools.pairwise(cuts)), owners, strict=True))


def _span(span: range) -> str:
    return f"{span.start}:{span.stop}"


def _runs(ranks: Iterable[int]) -> str:
    """Such as `0-3,8`."""
    groups = itertools.groupby(enumerate(sorted(ranks)), key=lambda pair: pair[1] - pair[0])
    runs = [[rank for _, rank in run] for _, run in groups]
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ",".join(map(str, run)) for run in runs]
    return ",".join([*texts[:2], "...", texts[-1]] if len(texts) > _MOST_RUNS else texts)
