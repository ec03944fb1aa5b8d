"""The op table. An op is a row of data; each interpreter keeps a table of its own by these rows."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from shardfuse.ir.ops import factors, shapes


class OpKind(Enum):
    POINTWISE = auto()
    REDUCTION = auto()
    VIEW = auto()  # each element is one of the operand's, found by arithmetic on its index
    INDEXED = auto()  # reads its own index, or chooses its source by it
    LIBRARY = auto()


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    name: str
    kind: OpKind
    # None where the caller states the result's shape.
    shape: shapes.ShapeFunction | None
    factors: factors.FactorRule
    # The reduction that joins partial results, for an op with a reduced factor.
    combine: str | None = None
    # The operand that is added once after that reduction.
    addend: int | None = None
    # The operands in the order that they claim a sharding; None puts the most sharded first.
    priority: tuple[int, ...] | None = None

    @property
    def passes_values_on(self) -> bool:
        """Whether it only rearranges or converts them."""
        return self.kind is OpKind.VIEW or self is CAST

    def __repr__(self) -> str:
        return self.name


def _pointwise(names: str) -> list[Op]:
    return [
        Op(name, OpKind.POINTWISE, shapes.pointwise, factors.pointwise) for name in names.split()
    ]


def _reduction(name: str) -> Op:
    return Op(name, OpKind.REDUCTION, shapes.reduction, factors.reduction, combine=name)


FLOATING_UNARY = _pointwise(
    "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal tanh sigmoid erf erfc "
    "sin cos tan asin acos atan sinh cosh asinh acosh atanh lgamma erfinv erfcinv"
)
EXP = FLOATING_UNARY[0]
ROUNDING = _pointwise("ceil floor round trunc")
NEG, ABS, BITWISE_NOT, CAST, BITCAST = _pointwise("neg abs bitwise_not cast bitcast")
ADD, SUB, MUL, DIV, FMOD, POW, ATAN2 = _pointwise("add sub mul div fmod pow atan2")
MINIMUM, MAXIMUM, WHERE = _pointwise("minimum maximum where")
BITWISE_AND, BITWISE_OR, BITWISE_XOR = _pointwise("bitwise_and bitwise_or bitwise_xor")
NEXTAFTER, GCD, COMPLEX, REAL, IMAG = _pointwise("nextafter gcd complex real imag")
# A count that is negative, or the type's width or more, shifts every bit out.
SHIFTS = _pointwise("bitwise_left_shift bitwise_right_shift logical_right_shift")
# Operands: a seed, an offset and an index. The result is 64 random bits. The lower halves of
# four neighbouring indices are one Philox block, and the upper halves another.
(PHILOX,) = _pointwise("philox")
EQ, NE, LT, LE, GT, GE = _pointwise("eq ne lt le gt ge")

SUM, PROD, MAX, MIN = map(_reduction, ("sum", "prod", "max", "min"))
# The mean, and the sum of squared deviations from it, in one pass.
WELFORD = Op("welford", OpKind.REDUCTION, shapes.welford, factors.welford)
# What takes one more element into each reduction.
STEPS = {SUM: ADD, PROD: MUL, MAX: MAXIMUM, MIN: MINIMUM}

SET = Op("set", OpKind.VIEW, shapes.pointwise, factors.pointwise)
SEGMENT_SET = Op("segment_set", OpKind.VIEW, shapes.pointwise, factors.pointwise)
BROADCAST = Op("broadcast", OpKind.VIEW, None, factors.reshape)
SQUEEZE = Op("squeeze", OpKind.VIEW, None, factors.reshape)
RESHAPE = Op("reshape", OpKind.VIEW, None, factors.reshape)
EXPAND = Op("expand", OpKind.VIEW, None, factors.pointwise)
PERMUTE = Op("permute", OpKind.VIEW, shapes.permute, factors.permute)
SLICE = Op("slice", OpKind.VIEW, None, factors.resize)
# A rank's part of a tensor that it holds more of. Only localized Fusions have it.
PICK = Op("pick", OpKind.VIEW, None, factors.whole)

COPY = Op("copy", OpKind.POINTWISE, shapes.pointwise, factors.pointwise)
FULL = Op("full", OpKind.POINTWISE, None, factors.pointwise)
# A copy whose memory order is `axes`, or that of a second operand, which it does not read.
ORDERED_COPY = Op("ordered_copy", OpKind.INDEXED, None, factors.ordered_copy)
# Global positions. It does not read its operand, if it has one, but is sharded like it.
IOTA = Op("iota", OpKind.INDEXED, None, factors.pointwise)
CAT = Op("cat", OpKind.INDEXED, shapes.cat, factors.resize)
# Operands: indices of any rank, then the tensor whose axis they replace.
INDEX_SELECT = Op(
    "index_select", OpKind.INDEXED, shapes.index_select, factors.index_select, "sum", None, (1, 0)
)
# Operands: indices, then a tensor of their shape but for one axis.
GATHER = Op("gather", OpKind.INDEXED, shapes.gather, factors.gather, "sum", priority=(1, 0))
GATHERS = (INDEX_SELECT, GATHER)
# Operands: indices, updates of their shape, and the tensor that those are put in or added to.
SCATTER, SCATTER_ADD = SCATTERS = tuple(
    Op(name, OpKind.INDEXED, shapes.same_shape, factors.scatter)
    for name in ("scatter", "scatter_add")
)
ONE_HOT = Op("one_hot", OpKind.INDEXED, None, factors.one_hot)
# From CSR row pointers, the row of each stored entry.
CSR_ROWS = Op("csr_rows", OpKind.INDEXED, None, factors.whole)
# Operands: a value, and the input of the Fusion that it is written into.
ASSIGN = Op("assign", OpKind.INDEXED, shapes.same_shape, factors.pointwise, priority=(1, 0))
# Sums over leading axes into a new first axis, whose entries add up to the whole sum. How the rows
# are dealt to those entries is the kernel's choice. Only localized Fusions have it.
SUM_IN_PARTS = Op("sum_in_parts", OpKind.INDEXED, None, factors.whole)
# Between a sharded axis and two: one for the ranks, and one for a rank's shard. `stack_shards` pads
# the shards with its second operand. Neither moves data, as their tensors are laid out for them.
STACK_SHARDS = Op("stack_shards", OpKind.INDEXED, None, factors.restack)
UNSTACK_SHARDS = Op("unstack_shards", OpKind.INDEXED, None, factors.restack)
# Lays a rank's shards end to end, for one collective to carry; and finds one of them again.
PACK_SHARDS = Op("pack_shards", OpKind.LIBRARY, None, factors.whole)
UNPACK_SHARD = Op("unpack_shard", OpKind.INDEXED, None, factors.whole)
# A tensor, from the steps of a stream along `axes`.
JOIN_CHUNKS = Op("join_chunks", OpKind.LIBRARY, None, factors.whole)
# A rank's own partial result, without the axis for the ranks. A ring adds these up.
OWN_PART = Op("own_part", OpKind.INDEXED, None, factors.whole)
# Reads a grouping's offsets on the host, which gives its RaggedLevels their row counts.
COUNT_ROWS = Op("count_loads", OpKind.LIBRARY, None, factors.whole)
ON_SHARDS = (
    *(STACK_SHARDS, UNSTACK_SHARDS, PACK_SHARDS, UNPACK_SHARD),
    *(JOIN_CHUNKS, OWN_PART, COUNT_ROWS),
)
# By the op that each one does to rows which lie on other ranks: all-to-alls whose counts are data.
# Operands: the rows, indices that every rank has, and for a scatter the tensor that it starts from.
ROUTED = {
    op: Op(f"routed_{op}", OpKind.LIBRARY, None, factors.whole) for op in (INDEX_SELECT, *SCATTERS)
}

LINEAR = Op(
    "linear", OpKind.LIBRARY, shapes.linear, factors.linear, "sum", addend=2, priority=(1, 2, 0)
)
MATMUL = Op("matmul", OpKind.LIBRARY, shapes.matmul, factors.matmul, "sum", priority=(1, 0))
# Operands: query, key, value; perhaps a mask (Bool, or added to the scores); with dropout, a seed.
# Results: the output and the log-sum-exp. See attention_roles.py.
ATTENTION = Op("attention", OpKind.LIBRARY, shapes.attention, factors.attention)
# After the value come the output's gradient, and usually the forward's two results.
ATTENTION_BACKWARD = Op(
    "attention_backward", OpKind.LIBRARY, shapes.attention_backward, factors.attention_backward
)
# Queries against one block of the keys. Operands as for attention; both results are widened.
ATTENTION_BLOCK = Op("attention_block", OpKind.LIBRARY, None, factors.heads)
# Operands as for attention_backward, with the results of the whole attention.
ATTENTION_BLOCK_BACKWARD = Op("attention_block_backward", OpKind.LIBRARY, None, factors.heads)
# Operands: two matrices, and where each group ends.
GROUPED_MM = Op(
    "grouped_mm", OpKind.LIBRARY, shapes.grouped_mm, factors.grouped_mm, "sum", priority=(1, 0, 2)
)
# By the reduction that each one runs.
SCANS = {
    op: Op(f"cum{op}", OpKind.LIBRARY, shapes.pointwise, factors.scan)
    for op in (SUM, PROD, MAX, MIN)
}
# The first `count` values in sorted order, and their indices. Equal values keep their order.
TOPK = Op("topk", OpKind.LIBRARY, shapes.topk, factors.topk)
# An op of torch's that has no row here. Only the PyTorch front end records it.
TORCH = Op("torch", OpKind.LIBRARY, None, factors.foreign)
# A number from torch's generator: new for each call, and the same on every rank. With a `count` it
# is one op's own, and the host knows it, as torch's random ops need.
SEED = Op("seed", OpKind.LIBRARY, None, factors.whole)

BY_NAME = {
    op.name: op
    for op in (
        *FLOATING_UNARY, *ROUNDING, *SHIFTS, *SCANS.values(), *ROUTED.values(), *globals().values()
    )
    if isinstance(op, Op)
}  # fmt: skip

# The ops that have no meaning on complex operands.
REAL_ONLY = frozenset(
    (
        *(BY_NAME[name] for name in ("erf", "erfc", "erfinv", "erfcinv", "lgamma")),
        *(*ROUNDING, FMOD, ATAN2, NEXTAFTER, COMPLEX),
        *(LT, LE, GT, GE, MINIMUM, MAXIMUM, MIN, MAX),
    )
)
