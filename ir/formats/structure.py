"""What makes two Fusions the same program."""

from shardfuse.ir.extent import Extent, substitute, symbol, symbols_of
from shardfuse.ir.formats.serialization import checksum, to_json
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.ir.transforms.rewrite import copy_fusion


def structure_of(fusion: Fusion) -> str:
    """A digest of the ops, types, shapes, shardings and checks, but not of names or lines.

    Names shift with dead ops, with calls that raised, and in a shared container.
    """
    names: list[str] = []
    for value in fusion.inputs():
        if isinstance(value, TensorView):
            names += (name for size in value.extents for name in sorted(symbols_of(size)))
        else:
            names.append(value.name)
    renamed = {name: symbol(f"i{number}") for number, name in enumerate(names)}

    def resize(size: Extent) -> Extent:
        return substitute(size, renamed)

    data = to_json(copy_fusion(fusion, resize))
    for entry in (*data["values"], *data["exprs"]):
        entry.update((key, None) for key in ("tensor", "scalar", "source") if key in entry)
    data["requirements"] = sorted(
        str((resize(demand.left), resize(demand.right), demand.equal))
        for demand in fusion.requirements
    )
    if fusion.computed_sizes:  # which still go by these
        data["names"] = names
    return checksum(data)
