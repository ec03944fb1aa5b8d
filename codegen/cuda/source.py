"""Prints a loop nest as CUDA C++."""

from shardfuse.codegen.cuda.columns import ColumnPrinter, TransposePrinter
from shardfuse.codegen.cuda.rows import RowPrinter
from shardfuse.codegen.cuda.schedule import CudaVariant
from shardfuse.codegen.lowering.nest import LoopNest
from shardfuse.codegen.lowering.online import online
from shardfuse.codegen.printing.printer import Source


def print_cuda(nest: LoopNest, variant: CudaVariant) -> Source:
    """The entry takes (sizes, *pointers, *scalars), and if split, (partials, splits, stage)."""
    if variant.tiled:
        return TransposePrinter(nest, variant).source()
    printer = RowPrinter if nest.reduces_along_memory else ColumnPrinter
    return printer(nest if variant.keeps_row else online(nest), variant).source()
