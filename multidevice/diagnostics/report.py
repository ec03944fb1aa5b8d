"""A plan as one HTML page. It has no script and loads nothing, and all of its text is escaped."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from html import escape

from shardfuse.ir.formats.printer import print_transforms
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import layout_of
from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.multidevice.host.host_ir import Post
from shardfuse.runtime.scheduling.steps import Launch, LibraryCall

HostSteps = dict[int, Launch | LibraryCall | Post]  # by row

# In pixels. The graph's rows are as high as those of the table beside it.
_ROW, _GUTTER = 30, 120

_STYLE = f"""
:root {{ color-scheme: light dark; --line: #8884; --dim: #777f8c;
  --kernel: #2f6fc4; --library: #2e8b57; --collective: #d2690a }}
body {{ font: 14px/1.45 system-ui, sans-serif; max-width: 90em; margin: 2em auto; padding: 1em }}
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
.graph path {{ fill: none; stroke: var(--dim); stroke-width: 1.3 }}
.graph path:hover {{ stroke: red; stroke-width: 3 }}
.kernel {{ color: var(--kernel); fill: var(--kernel) }}
.library {{ color: var(--library); fill: var(--library) }}
.collective {{ color: var(--collective); fill: var(--collective); font-weight: 600 }}
"""


@dataclass(frozen=True)
class Entry:
    """A kernel, a library call, a collective, a graph break, or the head of a loop or a task."""

    kind: str
    name: str
    size: str
    detail: str
    sources: tuple[str, str] | None = None  # CUDA and C++
    depth: int = 0  # inside loops and their tasks

    @property
    def indented_kind(self) -> str:
        return "  " * self.depth + self.kind


def html_report(heading: str, steps: Sequence[Entry], host_steps: HostSteps, fusion: Fusion) -> str:
    kernels = Counter(step.sources for step in steps if step.sources is not None)
    numbers = {sources: number for number, sources in enumerate(kernels)}
    sections = {
        "Segments": _graph(steps, host_steps, numbers),
        "Collectives": _collectives(steps),
        "Kernels": "".join(_kernel(numbers[s], s, uses, steps) for s, uses in kernels.items()),
        "Tensors": _tensors(fusion),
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


def _graph(
    steps: Sequence[Entry], host_steps: HostSteps, numbers: dict[tuple[str, str], int]
) -> str:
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
            f'<tr id="step{row}"><td class="size">{row}</td><td class="{step.kind}">'
            f"{'&emsp;' * step.depth}{step.kind}</td><td>{name}</td>"
            f'<td class="size">{step.size}</td><td>{escape(step.detail)}</td></tr>'
        )
    return (
        "<p>In the order that this rank runs them. A curve carries a tensor down to a segment that "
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


def _collectives(steps: Sequence[Entry]) -> str:
    rows = [
        f'<td><a href="#step{row}">{row}</a></td><td class="collective">{escape(step.name)}</td>'
        f'<td class="size">{step.size}</td><td>{escape(step.detail)}</td>'
        for row, step in enumerate(steps)
        if step.kind == "collective"
    ]
    return _table(["Segment", "Collective", "Bytes", "Cause"], rows) if rows else ""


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
            f"<td>{names[mesh]}</td><td>{escape(made)}</td>"
        )

    described = (
        _folded(f"{name}: {dict(zip(mesh.names, mesh.shape, strict=True))}", str(mesh))
        for mesh, name in names.items()
    )
    heads = ["Tensor (open it for its transforms)", "Sharding", "On", "Made by"]
    return "".join(described) + _table(heads, map(row, fusion.tensors()))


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
