"""Every estimate of bytes or seconds that a plan is chosen by.

All are nominal, and never timed, as every rank must make the same choice.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from shardfuse.ir.extent import Sizes, evaluate, evaluate_all, product
from shardfuse.ir.graph.layout import Layout, layout_of
from shardfuse.ir.graph.tensor_view import TensorView, involved, operands, results
from shardfuse.ir.graph.values import Expr
from shardfuse.ir.mesh import ParallelType
from shardfuse.ir.tiling import ways
from shardfuse.launch.transport import Kind
from shardfuse.multidevice.resharding.communication import Communication
from shardfuse.multidevice.resharding.reshard import beyond_common

# Copying more than this into a bucket takes longer than starting a collective of its own.
LARGEST_BUCKETED_BYTES = 1 << 18
# Up to this, as in decoding, a second collective takes longer to start than gathering halves saves.
LARGEST_WHOLE_BYTES = 1 << 20
# Of a product's and its collective's time. The rates are too rough to trust a smaller saving.
_LEAST_SAVING = 0.1
# Stands for any size that is not fixed, in a choice that must not depend on the call.
_TYPICAL_SIZE = 1024


@dataclass(frozen=True)
class Rates:
    flops: float
    half_flops: float
    memory: float  # bytes a second
    link: float
    chunk_seconds: float  # to launch one more product and one more collective


def rates_of(is_gpu: bool, is_one_host: bool, link_gbits: float | None = None) -> Rates | None:
    """None where nothing can be hidden: CPU ranks on one host move data with their own cores."""
    if is_gpu:
        link = (link_gbits or (1200 if is_one_host else 200)) / 8e-9
        return Rates(4e13, 4e14, 1.5e12, link, 4e-5)
    if is_one_host and link_gbits is None:
        return None
    return Rates(1.5e11, 1.5e11, 1.5e10, (link_gbits or 10) / 8e-9, 2e-4)


def whole_bytes(tensor: TensorView, sizes: Sizes) -> int:
    return evaluate(product(tensor.extents), sizes) * tensor.data_type.itemsize


def typical_bytes(tensor: TensorView) -> int:
    return whole_bytes(tensor, defaultdict(lambda: _TYPICAL_SIZE)) or tensor.data_type.itemsize


def largest_shard(tensor: TensorView, sizes: Sizes) -> Sequence[int]:
    return evaluate_all(layout_of(tensor).largest_shape(tensor.extents), sizes)


def shard_bytes(tensor: TensorView, sizes: Sizes) -> int:
    return math.prod(largest_shard(tensor, sizes)) * tensor.data_type.itemsize


def bytes_received(tensor: TensorView, source: Layout, target: Layout, sizes: Sizes) -> float:
    """About how much a rank lacks."""
    if source.contains(target):
        return 0
    wanted = whole_bytes(tensor, sizes) / math.prod(map(ways, target.axes))
    if source.mesh != target.mesh:
        return wanted
    pairs = zip(source.axes, target.axes, strict=True)
    return wanted * (1 - 1 / math.prod(ways(beyond_common(*pair)[0]) for pair in pairs))


def bytes_reduced(
    tensor: TensorView, source: Layout, target: Layout, over: Collection[ParallelType], sizes: Sizes
) -> float:
    """The same for joining partial results."""
    held = whole_bytes(tensor, sizes) / math.prod(map(ways, source.axes))
    return _ring_bytes(held, math.prod(map(source.mesh.axis_size, over)), source == target)


def _ring_bytes(nbytes: float, team: int, is_all_reduce: bool) -> float:
    """An all-reduce is a reduce-scatter and an all-gather."""
    return nbytes * (1 - 1 / team) * (2 if is_all_reduce else 1)


def seconds_hidden(
    collective: Communication, products: Sequence[Expr], chunks: int, rates: Rates, sizes: Sizes
) -> float:
    """What overlap saves: all but one chunk of the shorter side, less what chunks cost."""
    whole = max(shard_bytes(tensor, sizes) for tensor in involved(collective.expr))
    moved = _ring_bytes(whole, len(collective.team), collective.kind is Kind.all_reduce)
    is_half = operands(products[0])[0].data_type.itemsize <= 2
    flops = sum(_flops(expr, sizes) for expr in products)
    moving, computing = moved / rates.link, flops / (rates.half_flops if is_half else rates.flops)
    # Each chunk reads the weights again, and the results are joined by a copy.
    weights = sum(shard_bytes(operands(expr)[1], sizes) for expr in products)
    cost = (chunks - 1) * rates.chunk_seconds + ((chunks - 1) * weights + 2 * whole) / rates.memory
    saved = min(moving, computing) * (1 - 1 / chunks) - cost
    return saved if saved > _LEAST_SAVING * (moving + computing) else 0


def _flops(expr: Expr, sizes: Sizes) -> int:
    """Of a matrix product, on one rank."""
    depth = largest_shard(operands(expr)[0], sizes)[-1]
    return 2 * depth * math.prod(largest_shard(results(expr)[0], sizes))
