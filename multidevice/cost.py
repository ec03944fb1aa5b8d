"""The one cost model: what a step takes on a Cluster. Passes choose by it, and estimates sum it."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

from shardfuse.ir import ops
from shardfuse.ir.dtypes import DataType
from shardfuse.ir.extent import Sizes, evaluate, evaluate_all, product
from shardfuse.ir.graph.layout import Layout, layout_of
from shardfuse.ir.graph.tensor_view import TensorView, involved, operands
from shardfuse.ir.graph.values import Expr
from shardfuse.ir.mesh import DeviceMesh, ParallelType
from shardfuse.ir.ops.attrs import AttentionAttrs, ForeignAttrs
from shardfuse.ir.tiling import mesh_axes, ways
from shardfuse.launch.transport import Kind
from shardfuse.multidevice.cluster import Cluster
from shardfuse.multidevice.resharding.communication import Communication
from shardfuse.multidevice.resharding.reshard import beyond_common

# Up to this, as in decoding, a second collective takes longer to start than gathering halves saves.
LARGEST_WHOLE_BYTES = 1 << 20
# Of a product's and its collective's time. The rates are too rough to trust a smaller saving.
_LEAST_SAVING = 0.1
# Stands for any size that is not fixed, in a choice that must not depend on the call.
_TYPICAL_SIZE = 1024
_BACKWARDS = (ops.ATTENTION_BACKWARD, ops.ATTENTION_BLOCK_BACKWARD)
_BOTH_WAYS = (Kind.all_gather, Kind.reduce_scatter, Kind.all_to_all)

Shapes = Sequence[Sequence[int]]


def whole_bytes(tensor: TensorView, sizes: Sizes) -> int:
    return evaluate(product(tensor.extents), sizes) * tensor.data_type.itemsize


def typical_bytes(tensor: TensorView) -> int:
    return whole_bytes(tensor, defaultdict(lambda: _TYPICAL_SIZE)) or tensor.data_type.itemsize


def largest_shard(tensor: TensorView, sizes: Sizes) -> Sequence[int]:
    return evaluate_all(layout_of(tensor).largest_shape(tensor.extents), sizes)


def shard_bytes(tensor: TensorView, sizes: Sizes) -> int:
    return math.prod(largest_shard(tensor, sizes)) * tensor.data_type.itemsize


def flops_of(expr: Expr, shapes: Shapes, sizes: Sizes) -> float:
    """Of a library call on these operands and results, or 0 if it mostly moves memory."""
    given, made, attrs = shapes[: len(operands(expr))], shapes[len(operands(expr)) :], expr.attrs
    if isinstance(attrs, AttentionAttrs):
        *heads, queries, depth = given[0]
        keys, value_depth = given[2][-2:]
        pairs = queries * keys
        if attrs.causal:
            diagonal = evaluate(attrs.diagonal, sizes)
            pairs = _pairs_seen(queries + diagonal, keys) - _pairs_seen(diagonal, keys)
        products = 2.5 if expr.op in _BACKWARDS else 1  # it makes the scores again
        return 2 * math.prod(heads) * pairs * (depth + value_depth) * products
    if expr.op in (ops.LINEAR, ops.MATMUL, ops.GROUPED_MM):
        is_by_depth = expr.op is ops.GROUPED_MM and len(made[0]) > len(given[1])
        return 2 * given[0][-1] * math.prod(made[0][1:] if is_by_depth else made[0])
    if isinstance(attrs, ForeignAttrs) and str(attrs.call) == "aten.convolution":
        return 2 * math.prod(made[0]) * math.prod(given[1][1:])
    if isinstance(attrs, ForeignAttrs) and str(attrs.call) == "aten.convolution_backward":
        gradients = sum(len(shape) > 1 for shape in made)
        return 2 * gradients * math.prod(given[0]) * math.prod(given[-1][1:])
    return 0


def _pairs_seen(queries: int, keys: int) -> int:
    """Under a causal mask, by so many queries from the first on."""
    rising = min(max(queries, 0), keys)
    return rising * (rising + 1) // 2 + max(queries - keys, 0) * keys


def computing_seconds(cluster: Cluster, expr: Expr, dtype: DataType, flops: float) -> float:
    """Without the time to read its operands and write its results."""
    is_half = dtype.itemsize <= 2
    if isinstance(expr.attrs, AttentionAttrs):
        rate = cluster.half_attention_flops if is_half else cluster.attention_flops
    else:
        rate = cluster.half_flops if is_half else cluster.flops
    return flops / rate * max(dtype.itemsize / 4, 1) * (1 + dtype.is_complex)


class Link(NamedTuple):
    """What a team's collectives go through."""

    is_within_host: bool
    latency: float
    bandwidth: float
    all_reduce_bandwidth: float


@lru_cache(maxsize=1 << 10)
def link_of(cluster: Cluster, team: tuple[int, ...]) -> Link:
    """A team that has several devices of each host uses all their network adapters."""
    hosts, doublings = cluster.hosts_of(team), math.ceil(math.log2(len(team)))
    inside = cluster.host_bandwidth, cluster.host_all_reduce_bandwidth
    if len(hosts) == 1:
        return Link(True, doublings * cluster.host_latency, *inside)
    across = min(hosts.values()) * cluster.network_bandwidth
    rates = (min(across, rate) if len(hosts) < len(team) else across for rate in inside)
    return Link(False, doublings * cluster.network_latency, *rates)


def link_along(cluster: Cluster, mesh: DeviceMesh, axes: Collection[ParallelType]) -> Link:
    return link_of(cluster, mesh.team(mesh.ranks[0], axes))


def collective_seconds(cluster: Cluster, kind: Kind, team: tuple[int, ...], nbytes: float) -> float:
    """`nbytes` are those of the larger of a rank's two buffers."""
    if len(team) < 2:
        return 0
    link, share = link_of(cluster, team), 1 - 1 / len(team)
    if kind is Kind.all_reduce:  # a reduce-scatter and an all-gather
        return link.latency + 2 * share * nbytes / link.all_reduce_bandwidth
    if kind in (Kind.send_recv, Kind.all_to_all) and not link.is_within_host:
        return cluster.network_latency + nbytes / cluster.network_bandwidth  # each for itself
    return link.latency + (share if kind in _BOTH_WAYS else 1) * nbytes / link.bandwidth


def can_overlap(cluster: Cluster, link: Link) -> bool:
    """CPU ranks on one host move data with their own cores."""
    return cluster.is_gpu or not link.is_within_host


def largest_bucketed_bytes(cluster: Cluster, link: Link) -> int:
    """To copy more into a bucket, and to send it late, takes longer than a collective's start."""
    each = 2 / cluster.memory_rate + 2 / link.all_reduce_bandwidth
    return 1 << int(math.log2((link.latency + cluster.launch_seconds) / each))


def cost_of_moving(
    tensor: TensorView, source: Layout, target: Layout, sizes: Sizes, cluster: Cluster
) -> float:
    """About the bytes that a rank lacks. Those from other hosts count for as long as they take."""
    if source.contains(target):
        return 0
    wanted = whole_bytes(tensor, sizes) / math.prod(map(ways, target.axes))
    if source.mesh != target.mesh:
        return wanted
    left = [beyond_common(*pair)[0] for pair in zip(source.axes, target.axes, strict=True)]
    along = mesh_axes(level for levels in left for level in levels)
    return wanted * (1 - 1 / math.prod(map(ways, left))) * _slowness(cluster, source.mesh, along)


def cost_of_reducing(
    tensor: TensorView,
    source: Layout,
    target: Layout,
    over: Collection[ParallelType],
    sizes: Sizes,
    cluster: Cluster,
) -> float:
    """The same for joining partial results."""
    held = whole_bytes(tensor, sizes) / math.prod(map(ways, source.axes))
    share = 1 - 1 / math.prod(map(source.mesh.axis_size, over))
    return held * share * (2 if source == target else 1) * _slowness(cluster, source.mesh, over)


def _slowness(cluster: Cluster, mesh: DeviceMesh, axes: Collection[ParallelType]) -> float:
    if cluster.devices_per_host >= cluster.devices:
        return 1
    return cluster.host_bandwidth / link_along(cluster, mesh, axes).bandwidth


def seconds_hidden(
    collective: Communication, products: Sequence[Expr], chunks: int, cluster: Cluster, sizes: Sizes
) -> float:
    """What overlap saves: all but one chunk of the shorter side, less what chunks cost."""
    if not can_overlap(cluster, link := link_of(cluster, collective.team)):
        return 0
    whole = max(shard_bytes(tensor, sizes) for tensor in involved(collective.expr))
    moving = collective_seconds(cluster, collective.kind, collective.team, whole) - link.latency
    computing = sum(_product_seconds(expr, cluster, sizes) for expr in products)
    # Each chunk reads the weights again, and the results are joined by a copy.
    weights = sum(shard_bytes(operands(expr)[1], sizes) for expr in products)
    each = link.latency + 2 * cluster.launch_seconds + weights / cluster.memory_rate
    cost = (chunks - 1) * each + 2 * whole / cluster.memory_rate
    saved = min(moving, computing) * (1 - 1 / chunks) - cost
    return saved if saved > _LEAST_SAVING * (moving + computing) else 0


def _product_seconds(expr: Expr, cluster: Cluster, sizes: Sizes) -> float:
    flops = flops_of(expr, [largest_shard(tensor, sizes) for tensor in involved(expr)], sizes)
    return computing_seconds(cluster, expr, operands(expr)[0].data_type, flops)
