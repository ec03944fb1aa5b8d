"""A segmented Fusion as Graphviz source: a cluster for each group, with communication in orange."""

from collections.abc import Sequence

from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.layout import layout_of
from shardfuse.ir.graph.tensor_view import TensorView, operands, tensors
from shardfuse.ir.graph.values import Expr
from shardfuse.segmenter.groups import COMMUNICATION, SegmentedGroup

_COMPUTE_STYLE = 'style="rounded,filled"; color="#3b6ea5"; fillcolor="#e8f0fa";'
_COMMUNICATION_STYLE = 'style="dashed,bold,filled"; color="#c8600a"; fillcolor="#ffe3c7";'


def to_graphviz(fusion: Fusion, groups: Sequence[SegmentedGroup]) -> str:
    lines = [
        "digraph segmented_fusion {",
        '  graph [fontname="Helvetica", labeljust=l];',
        '  node [fontname="Helvetica", shape=box, style=filled, fillcolor=white];',
        '  edge [fontname="Helvetica", fontsize=10];',
    ]
    nodes: dict[TensorView, str] = {}
    for tensor in tensors(fusion.inputs()):
        nodes[tensor] = f"input_{tensor.name}"
        lines.append(f"  {nodes[tensor]} [shape=ellipse, label={_quoted(_describe(tensor))}];")
    for group in groups:
        style = _COMMUNICATION_STYLE if group.scheduler == COMMUNICATION else _COMPUTE_STYLE
        lines.append(f"  subgraph cluster_{group.id} {{")
        lines.append(f"    label={_quoted(f'{group.id}: {group.scheduler}')}; {style}")
        for expr in group.exprs:
            label = f"{expr.op} (recomputed)" if expr in group.part.copies else expr.op.name
            lines.append(f"    {_node(group, expr)} [label={_quoted(label)}];")
        lines.append("  }")
        for expr in group.exprs:
            for tensor in dict.fromkeys(operands(expr)):
                if tensor.producer is not None and tensor not in group.inputs:
                    lines.append(f"  {_node(group, tensor.producer)} -> {_node(group, expr)};")
                else:
                    label = _quoted(f" {_describe(tensor)}" if tensor.producer else "")
                    lines.append(
                        f"  {nodes[tensor]} -> {_node(group, expr)} [label={label}, penwidth=2];"
                    )
        nodes |= {t: _node(group, t.producer) for t in group.outputs if t.producer is not None}
    for number, tensor in enumerate(fusion.outputs()):
        label = _quoted(_describe(tensor))
        lines.append(f"  output_{number} [shape=ellipse, peripheries=2, label={label}];")
        lines.append(f"  {nodes[tensor]} -> output_{number} [penwidth=2];")
    return "\n".join([*lines, "}", ""])


def _node(group: SegmentedGroup, expr: Expr) -> str:
    return f"group_{group.id}_expr_{expr.number}"


def _describe(tensor: TensorView) -> str:
    sharding = "" if tensor.mesh is None else f"\n{layout_of(tensor)}"
    return f"{tensor.name} {tensor.data_type.label}{list(tensor.extents)}{sharding}"


def _quoted(text: str) -> str:
    """Mesh axes and schedulers are named by users, and their text must stay text."""
    for plain, escaped in (("\\", "\\\\"), ('"', '\\"'), ("&", "&amp;"), ("\n", "\\n")):
        text = text.replace(plain, escaped)
    return f'"{text}"'
