"""An Estimate as HTML: its parts, each kind of rank's timeline, and its memory over time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from html import escape
from itertools import groupby

from shardfuse.multidevice.diagnostics.estimate import (
    Estimate,
    Span,
    Timeline,
    highest_in_slices,
    in_time,
)
from shardfuse.multidevice.diagnostics.reports import in_units

# In pixels. A chart has one value for each, however many steps there are.
_LEFT, _WIDTH, _LANE, _MEMORY_HEIGHT = 150, 1000, 22, 140
_COLOURS = {
    **{"products": "#2e8b57", "attention": "#7b5cc4", "kernels": "#2f6fc4"},
    **{"other calls": "#1a9ba1", "collectives": "#d2690a", "optimizer": "#b0427c"},
    **{"other stages": "#8884", "host": "#888"},
}


def estimate_as_html(estimate: Estimate) -> str:
    times = (
        (f'<b style="color: {_COLOURS[kind]}">■</b> {kind}', in_time(n), n / estimate.seconds)
        for kind, n in estimate.seconds_by_kind.items()
    )
    sizes = ((x, in_units(n), n / estimate.peak_bytes) for x, n in estimate.bytes_by_role.items())
    parts = _parts("Time of the slowest rank", times) + _parts("Memory of the fullest rank", sizes)
    return (
        f'<p><b>{escape(estimate.heading)}</b></p><div class="beside">{parts}</div>'
        "<h3>Timeline</h3><p>A rank stands for all that are in the same meshes. Point at a bar for "
        f"its module.</p>{_timelines(estimate)}<h3>Memory over time</h3>{_memory(estimate)}"
    )


def _parts(title: str, rows: Iterator[tuple[str, str, float]]) -> str:
    cells = (
        f'<tr><td>{name}</td><td class="size">{amount}</td><td class="size">{share:.0%}</td></tr>'
        for name, amount, share in rows
    )
    return f'<table><tr><th colspan="3">{title}</th></tr>{"".join(cells)}</table>'


def _timelines(estimate: Estimate) -> str:
    lanes = []
    for timeline in estimate.timelines:
        lanes.append((f"rank {timeline.rank}", timeline.device))
        lanes += [("its transfers", timeline.transfers)] * bool(timeline.transfers)
    drawn = [
        _label(name, top + 15) + "".join(_bars(spans, estimate.seconds, top))
        for top, (name, spans) in zip(range(0, _LANE * len(lanes), _LANE), lanes, strict=True)
    ]
    return _chart(drawn, _LANE * len(lanes), estimate.seconds)


def _bars(spans: Sequence[Span], seconds: float, top: int) -> Iterator[str]:
    """Each column of pixels shows what takes the longest there."""
    columns: list[Counter[tuple[str, str]]] = [Counter() for _ in range(_WIDTH)]
    for span in spans:
        start, end = (time / seconds * _WIDTH for time in (span.start, span.end))
        for place in range(int(start), min(int(end) + 1, _WIDTH)):
            share = min(end, place + 1) - max(start, place)
            columns[place][span.kind, span.module] += round(share * 1e6)
    left = _LEFT
    for longest, run in groupby(columns, _longest):
        width = len(list(run))
        if longest is not None:
            colour = _COLOURS.get(longest[0], _COLOURS["collectives"])
            yield (
                f'<rect x="{left}" y="{top + 2}" width="{width}" height="{_LANE - 4}" '
                f'fill="{colour}"><title>{escape(" ".join(longest))}</title></rect>'
            )
        left += width


def _longest(column: Counter[tuple[str, str]]) -> tuple[str, str] | None:
    kinds: Counter[str] = Counter()
    for (kind, _), share in column.items():
        kinds[kind] += share
    if kinds.total() < 0.25e6:
        return None
    return next(key for key, _ in column.most_common() if key[0] == kinds.most_common(1)[0][0])


def _memory(estimate: Estimate) -> str:
    limit = estimate.cluster.memory_bytes
    is_limit_near = limit < 2 * estimate.peak_bytes
    highest = max(estimate.peak_bytes, limit * is_limit_near, 1)

    def height(nbytes: float) -> float:
        return round(10 + (_MEMORY_HEIGHT - 10) * (1 - nbytes / highest), 1)

    def line(timeline: Timeline) -> str:
        levels = enumerate(highest_in_slices(timeline, estimate.seconds, _WIDTH), _LEFT)
        points = " ".join(f"{x},{height(nbytes)}" for x, nbytes in levels)
        title = f"rank {timeline.rank}: at most {in_units(timeline.peak_bytes)}"
        return f'<polyline points="{points}"><title>{title}</title></polyline>'

    marks = {"0": 0, f"peak {in_units(estimate.peak_bytes)}": estimate.peak_bytes}
    drawn = [_label(text, height(nbytes) + 4) for text, nbytes in marks.items()]
    if is_limit_near:
        y, right = height(limit), _LEFT + _WIDTH
        drawn.append(f'<line x1="{_LEFT}" x2="{right}" y1="{y}" y2="{y}" stroke="red"/>')
        drawn.append(f'<text x="{right}" y="{y + 14}" text-anchor="end">a device\'s memory</text>')
    return _chart([*drawn, *map(line, estimate.timelines)], _MEMORY_HEIGHT, estimate.seconds)


def _label(text: str, y: float) -> str:
    return f'<text x="{_LEFT - 8}" y="{y}" text-anchor="end">{text}</text>'


def _chart(drawn: Sequence[str], height: int, seconds: float) -> str:
    ticks = (
        f'<text x="{_LEFT + _WIDTH * n // 4}" y="{height + 18}" text-anchor="middle">'
        f"{in_time(seconds * n / 4) if n else 0}</text>"
        for n in range(5)
    )
    box = f"0 0 {_LEFT + _WIDTH + 40} {height + 26}"
    return f'<svg class="chart" viewBox="{box}">{"".join([*drawn, *ticks])}</svg>'
