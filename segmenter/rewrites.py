"""Changes to a Fusion that only pay in the light of how it is cut. Each makes a new Fusion."""

from collections.abc import Collection

from shardfuse.ir import ops
from shardfuse.ir.dtypes import DataType
from shardfuse.ir.extent import product
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.tensor_view import TensorView, operands, results, tensors
from shardfuse.ir.graph.values import Expr, Scalar
from shardfuse.ir.transforms.rewrite import Site, rewrite


def narrow_edges(fusion: Fusion) -> Fusion:
    """A float32 value that every reader casts to one half type is cast once, where it is made."""
    live, outputs = set(fusion.exprs()), {tensor.name for tensor in fusion.outputs()}

    def half_type(tensor: TensorView) -> DataType | None:
        uses = [use for use in tensor.consumers if use in live]
        types = {use.outputs[0].data_type if use.op is ops.CAST else DataType.Float for use in uses}
        if tensor.data_type is not DataType.Float or tensor.name in outputs or len(types) != 1:
            return None
        (dtype,) = types
        is_early = len(uses) == 1 and tensor.producer and tensor.producer.op is not ops.SEGMENT_SET
        return dtype if dtype.widened is not dtype and not is_early else None

    made = (tensor for expr in fusion.exprs() for tensor in results(expr) if tensor.mesh is None)
    chosen = {tensor.name: dtype for tensor in made if (dtype := half_type(tensor))}
    if not chosen:
        return fusion
    narrowed: dict[str, TensorView] = {}

    def cast_early(site: Site) -> None:
        op = site.expr.op
        if op is ops.CAST and site.inputs[0].name in narrowed:
            alias = ops.COPY if site.outputs[0].name in outputs else ops.SET
            site.define(site.outputs[0], alias, narrowed[site.inputs[0].name])
            return
        site.keep()
        for tensor in tensors(site.outputs):
            if dtype := chosen.get(tensor.name):
                is_fence = op is ops.SEGMENT_SET
                half = site.temporary(
                    dtype, tensor.extents, ops.CAST, site.inputs[0] if is_fence else tensor
                )
                narrowed[tensor.name] = (
                    site.temporary(dtype, half.extents, op, half) if is_fence else half
                )

    return rewrite(fusion, cast_early)[0]


def translate_welfords(
    fusion: Fusion, chosen: Collection[Expr]
) -> tuple[Fusion, dict[Expr, list[Expr]]]:
    """Two plain passes are cheaper and more exact, for a row that is at hand anyway."""
    return rewrite(
        fusion, lambda site: welford_in_two_passes(site) if site.expr in chosen else site.keep()
    )


def welford_in_two_passes(site: Site) -> None:
    source, (mean, squares) = tensors(site.inputs)[0], tensors(site.outputs)
    attrs, dtype, shape = site.expr.attrs, source.data_type, operands(site.expr)[0].extents
    size = product(shape[axis] for axis in attrs.axes)
    count = site.fusion.adopt(Scalar(site.fusion.container, dtype))
    site.define(count, ops.CAST, Scalar.of_extent(site.fusion.container, size))
    total = site.temporary(dtype, mean.logical_shape, ops.SUM, source, attrs=attrs)
    site.define(mean, ops.DIV, total, count)
    kept = tuple(1 if axis in attrs.axes else n for axis, n in enumerate(shape))
    spread = site.temporary(dtype, kept, ops.BROADCAST, mean)
    deviation = site.temporary(dtype, shape, ops.SUB, source, spread)
    square = site.temporary(dtype, shape, ops.MUL, deviation, deviation)
    site.define(squares, ops.SUM, square, attrs=attrs)
