"""Changes to a Fusion that only pay in the light of how it is cut. Each makes a new Fusion."""

from collections.abc import Collection

from shardfuse.ir import ops
from shardfuse.ir.dtypes import DataType
from shardfuse.ir.extent import product
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.tensor_view import TensorView, results, tensors
from shardfuse.ir.graph.values import Expr, Scalar
from shardfuse.ir.ops.attrs import ReductionAttrs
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
            site.build.define(site.outputs[0], alias, narrowed[site.inputs[0].name])
            return
        site.keep()
        for tensor in tensors(site.outputs):
            if dtype := chosen.get(tensor.name):
                if op is ops.SEGMENT_SET:  # the cast goes before the boundary
                    half = site.build.cast(tensors(site.inputs)[0], dtype)
                    narrowed[tensor.name] = site.build.pointwise(op, half)
                else:
                    narrowed[tensor.name] = site.build.cast(tensor, dtype)

    return rewrite(fusion, cast_early, fusion.container)


def translate_welfords(
    fusion: Fusion, chosen: Collection[Expr]
) -> tuple[Fusion, dict[Expr, list[Expr]]]:
    """Two plain passes are cheaper and more exact, for a row that is at hand anyway.

    Also returns what each Expr became.
    """
    became = {}

    def rule(site: Site) -> None:
        start = len(site.fusion.recorded)
        (welford_in_two_passes if site.expr in chosen else Site.keep)(site)
        became[site.expr] = site.fusion.recorded[start:]

    return rewrite(fusion, rule, fusion.container), became


def welford_in_two_passes(site: Site) -> None:
    source, (mean, squares) = tensors(site.inputs)[0], tensors(site.outputs)
    build, attrs, shape = site.build, site.expr.attrs_as(ReductionAttrs), source.extents
    size = Scalar.of_extent(site.fusion.container, product(shape[axis] for axis in attrs.axes))
    count = build.record(ops.CAST, size, dtype=source.data_type)
    total = build.record(ops.SUM, source, attrs=attrs, shape=mean.logical_shape)
    build.define(mean, ops.DIV, total, count)
    kept = tuple(1 if axis in attrs.axes else n for axis, n in enumerate(shape))
    spread = build.record(ops.BROADCAST, mean, shape=kept)
    deviation = build.record(ops.SUB, source, spread, shape=shape)
    build.define(squares, ops.SUM, build.pointwise(ops.MUL, deviation, deviation), attrs=attrs)
