"""Fusions as text, in nvFuser's notation."""

from collections.abc import Iterable

from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.tensor_view import TensorView


def indented(lines: Iterable[object], depth: int = 1) -> list[str]:
    margin = "  " * depth
    return [margin + line for item in lines for line in str(item).splitlines()]


def print_math(fusion: Fusion, from_outputs_only: bool = True) -> str:
    return "\n".join(
        [
            "Inputs:",
            *indented(fusion.inputs()),
            "Outputs:",
            *indented(fusion.outputs()),
            "",
            "%kernel_math {",
            *map(str, fusion.exprs() if from_outputs_only else fusion.recorded),
            "} // %kernel_math",
        ]
    )


def print_transforms(tensor: TensorView) -> str:
    domain = tensor.domain()
    return "\n".join(
        [
            str(tensor),
            *([f" root domain : {domain.root}"] if domain.root else []),
            *indented(domain.root_transforms),
            f" logical domain : ({', '.join(map(str, domain.logical))})",
            *indented(domain.transforms),
            f" loop domain : ({', '.join(map(str, domain.loop))})",
        ]
    )


def print_fusion(fusion: Fusion) -> str:
    """The math, then every tensor's transforms and mesh."""
    transforms = map(print_transforms, fusion.tensors())
    return "\n".join([print_math(fusion), "", "TransformPrinter :", *transforms])
