"""A plan as one HTML page. It has no script and loads nothing, and all of its text is escaped."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import NamedTuple

from shardfuse.ir.formats.printer import print_transforms
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import layout_of
from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.multidevice.diagnostics.charts import estimate_as_html
from shardfuse.multidevice.diagnostics.estimate import Estimate
from shardfuse.multidevice.diagnostics.reports import Entry, Work, brief

HostSteps = dict[int, Work]  # by row

# In pixels. The graph's rows are as high as those of the table beside it.
_ROW, _GUTTER = 30, 120
# A longer table is folded away, so that the rest of the page stays within reach.
_MOST_OPEN_ROWS = 200
_MOST_TENSORS = 2000

_STYLE = f"""
:root {{ color-scheme: light dark; --line: #8884; --dim: #777f8c;
  --kernel: #2f6fc4; --library: #2e8b57; --collective: #d2690a }}
body {{ font: 14px/1.45 system-ui, sans-serif; max-width: 110em; margin: 2em auto; padding: 1em }}
h1 {{ font-size: 1.4em }} h2 {{ font-size: 1.15em; margin: 2em 0 .3em }}
p, th {{ color: var(--dim) }} a {{ color: var(--kernel) }} nav a {{ margin-right: 1.2em }}
table {{ border-collapse: collapse; width: 100% }}
th, td {{ text-align: left; padding: 4px 10px; vertical-align: top;
  box-shadow: 0 -1px var(--line) inset }}
td:last-child {{ overflow-wrap: anywhere }} .size {{ text-align: right; white-space: nowrap }}
pre {{ font-size: 12px; background: #8881; padding: .8em; overflow-x: auto }}
summary {{ cursor: pointer }} :target {{ background: #fc03 }}
.graph {{ display: flex; overflow-x: auto }} .graph svg {{ flex: none }}
.graph td {{ height: {_ROW}px; padding: 0 10px; white-space: nowrap; vertical-align: middle }}
.graph table {{ font-size: 12px }} .graph td:nth-last-child(2) {{ max-width: 16em; overflow: hidden;
  text-overflow: ellipsis }}
.graph path {{ fill: none; stroke: var(--dim); stroke-width: 1.3 }}
.graph path:hover {{ stroke: red; stroke-width: 3 }}
.beside {{ display: flex; flex-wrap: wrap; gap: 1em 4em; align-items: start }}
.beside table {{ width: 26em }} h3 {{ font-size: 1em; margin: 1.5em 0 .3em }}
.chart {{ max-width: 85em; font-size: 12px }} .chart text {{ fill: var(--dim) }}
.chart polyline {{ fill: none; stroke: var(--kernel); stroke-width: 1.5 }}
.kernel {{ color: var(--kernel); fill: var(--kernel) }}
.library {{ color: var(--library); fill: var(--library) }}
.collective {{ color: var(--collective); fill: var(--collective); font-weight: 600 }}
"""


class Section(NamedTuple):
    """A forward or a backward."""

    title: str
    heading: str
    steps: Sequence[Entry]
    host_steps: HostSteps
    fusion: Fusion


def html_page(
    heading: str, passes: Sequence[Section], estimate: Estimate | None, is_nominal: bool
) -> str:
    steps = [step for own in passes for step in own.steps]
    kernels = Counter(step.sources for step in steps if step.sources is not None)
    numbers = {sources: number for number, sources in enumerate(kernels)}
    nominal = "<p>These rates are nominal. Pass a Cluster for your machines' own.</p>" * is_nominal
    sections = {
        "Estimate": estimate and nominal + estimate_as_html(estimate),
        **{own.title: _if_long_folded(own, _graph(own, numbers)) for own in passes},
        "Collectives": "".join(_if_long_folded(own, _collectives(own)) for own in passes),
        "Kernels": "".join(_kernel(numbers[s], s, uses, steps) for s, uses in kernels.items()),
        "Tensors": "".join(_if_long_folded(own, _tensors(own.fusion)) for own in passes),
    }
    links = "".join(f'<a href="#{title}">{title}</a>' for title in sections)
    body = (f'<h2 id="{t}">{t}</h2>\n{html or "<p>None.</p>"}' for t, html in sections.items())
    return "\n".join(
        [
            '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{escape(heading)}</title><style>{_STYLE}</style></head><body>",
            f"<h1>{escape(heading)}</h1><nav>{links}</nav>",
            *body,
            "</body></html>\n",
        ]
    )


def _if_long_folded(of: Section, html: str) -> str:
    opened = " open" * (len(of.steps) <= _MOST_OPEN_ROWS)
    summary = f"{of.title}: {escape(of.heading.partition(': ')[2])}"
    return html and f"<details{opened}><summary>{summary}</summary>{html}</details>"


def _graph(of: Section, numbers: dict[tuple[str, str], int]) -> str:
    title, _, steps, host_steps, _ = of

    def middle(row: int) -> int:
        return row * _ROW + _ROW // 2

    drawn, rows, x = [], [], _GUTTER - 8
    for maker, reader, name in _edges(host_steps):
        # Longer edges swing wider, up to the width that there is.
        bend = x - 1.3 * x * (reader - maker) / (reader - maker + 5)
        start, end = middle(maker), middle(reader)
        curve = f"M{x} {start}C{bend:.0f} {start} {bend:.0f} {end} {x} {end}"
        drawn.append(f'<path d="{curve}"><title>{name}: {maker} to {reader}</title></path>')
    for row, step in enumerate(steps):
        drawn.append(f'<circle class="{step.kind}" cx="{x}" cy="{middle(row)}" r="5"/>')
        name = escape(step.name)
        if step.sources is not None:
            name = f'<a href="#kernel{numbers[step.sources]}">{name}</a>'
        rows.append(
            f'<tr id="{title}{row}"><td class="size">{row}</td><td class="{step.kind}">'
            f"{'&emsp;' * step.depth}{step.kind}</td><td>{name}</td>"
            f"{_cells(step)}</tr>"
        )
    return (
        "<p>In the order that this rank runs them. A curve carries a tensor down to a step that "
        f'reads it.</p><div class="graph"><svg width="{_GUTTER}" height="{len(steps) * _ROW}">'
        f"{''.join(drawn)}</svg><table>{''.join(rows)}</table></div>"
    )


def _edges(host_steps: HostSteps) -> Iterator[tuple[int, int, str]]:
    made_by: dict[str, int] = {}
    for row, step in host_steps.items():
        for name in dict.fromkeys(buffer.name for buffer in step.buffers):
            if name in made_by:
                yield made_by[name], row, name
        made_by |= {buffer.name: row for buffer in step.written}


def _cells(step: Entry) -> str:
    cells = map(escape, (step.module, step.shapes, step.detail))
    texts = (f'<td title="{text}">{text}</td>' for text in cells)
    return f'<td class="size">{step.size}</td>{"".join(texts)}'


def _collectives(of: Section) -> str:
    rows = [
        f'<td><a href="#{of.title}{row}">{row}</a></td>'
        f'<td class="collective">{escape(step.name)}</td>{_cells(step)}'
        for row, step in enumerate(of.steps)
        if step.kind == "collective"
    ]
    heads = ["Step", "Collective", "Bytes", "Module", "Shapes", "Cause"]
    return _table(heads, rows) if rows else ""


def _tensors(fusion: Fusion) -> str:
    meshes = dict.fromkeys(tensor.mesh for tensor in fusion.tensors() if tensor.mesh is not None)
    names = {mesh: f"mesh {number}" for number, mesh in enumerate(meshes)}

    def row(tensor: TensorView) -> str:
        expr, mesh = tensor.producer, tensor.mesh
        assert mesh is not None
        shape = f"{tensor.name} {tensor.data_type.label}{list(tensor.extents)}"
        transforms = print_transforms(tensor).replace(str(mesh), names[mesh])
        made = "input" if expr is None else f"{expr.op} at {expr.source}"
        return (
            f"<td>{_folded(shape, transforms)}</td><td>{escape(str(layout_of(tensor)))}</td>"
            f"<td>{names[mesh]}</td><td>{escape(brief(made))}</td>"
        )

    described = (
        _folded(f"{name}: {dict(zip(mesh.names, mesh.shape, strict=True))}", str(mesh))
        for mesh, name in names.items()
    )
    heads = ["Tensor (open it for its transforms)", "Sharding", "On", "Made by"]
    tensors = fusion.tensors()
    half, left_out = _MOST_TENSORS // 2, len(tensors) - _MOST_TENSORS
    if left_out <= 0:
        return "".join(described) + _table(heads, map(row, tensors))
    first, last = (_table(heads, map(row, part)) for part in (tensors[:half], tensors[-half:]))
    note = f"<p>{left_out:,} more lie between. NVFUSER_DUMP=fusion_ir_preseg prints them all.</p>"
    return "".join(described) + first + note + last


def _kernel(number: int, sources: tuple[str, str], uses: int, steps: Sequence[Entry]) -> str:
    step = next(step for step in steps if step.sources == sources)
    return (
        f'<div id="kernel{number}"><p><b class="kernel">{escape(step.name)}</b> '
        f"{escape(step.detail)}; in {uses} row(s) above</p>"
        f"{_folded('CUDA', sources[0])}{_folded('C++', sources[1])}</div>\n"
    )


def _table(heads: Sequence[str], rows: Iterable[str]) -> str:
    head = "".join(f"<th>{text}</th>" for text in heads)
    body = "\n".join(f"<tr>{row}</tr>" for row in rows)
    return f"<table><tr>{head}</tr>\n{body}</table>"


def _folded(summary: str, text: str) -> str:
    return f"<details><summary>{escape(summary)}</summary><pre>{escape(text)}</pre></details>"
