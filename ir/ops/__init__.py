"""The op table. An op is a row of data; each interpreter keeps a table of its own by these rows."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, replace
from enum import Enum, auto
from functools import partial

from shardfuse.ir.ops import factors, shapes
from shardfuse.ir.ops.attrs import (
    AttentionAttrs,
    Attrs,
    AxesAttrs,
    AxisAttrs,
    CheckAttrs,
    ForeignAttrs,
    FormulaAttrs,
    GroupedProductAttrs,
    IndexAttrs,
    PackAttrs,
    ProductAttrs,
    ReductionAttrs,
    RowCountAttrs,
    SeedAttrs,
    SliceAttrs,
    TopKAttrs,
)


class OpKind(Enum):
    POINTWISE = auto()
    REDUCTION = auto()
    VIEW = auto()  # each element is one of the operand's, found by arithmetic on its index
    INDEXED = auto()  # reads its own index, or chooses its source by it
    LIBRARY = auto()


POINTWISE, REDUCTION, VIEW, INDEXED, LIBRARY = OpKind


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    name: str
    kind: OpKind
    # None where the caller states the result's shape.
    shape: shapes.ShapeFunction | None
    factors: factors.FactorRule
    attrs: type[Attrs] = Attrs
    _: KW_ONLY
    # The name of the reduction that joins partial results, for an op with a reduced factor.
    combine: str | None = None
    # The operand that is added once after that reduction.
    addend: int | None = None
    # The operands in the order that they claim a sharding; None puts the most sharded first.
    priority: tuple[int, ...] | None = None
    # The operand that it writes into, and so must run beside. Nothing need read its result.
    updates: int | None = None
    # The operand that it adds the others to, so that it can take those a chunk at a time.
    accumulator: int | None = None
    # Whether its result has a memory order of its own, which a later copy would lose.
    fixes_memory_order: bool = False
    # Whether a pass records it for tensors that are laid out so that it moves no data.
    is_on_shards: bool = False
    # Whether it is an all-to-all whose counts are data.
    is_routed: bool = False

    @property
    def combiner(self) -> Op:
        return BY_NAME[str(self.combine)]

    @property
    def passes_values_on(self) -> bool:
        """Whether it only rearranges or converts them."""
        return self.kind is OpKind.VIEW or self is CAST

    @property
    def is_linear(self) -> bool:
        """Whether it may run on partial sums, which are joined afterwards."""
        return self.passes_values_on or self is ADD

    def __repr__(self) -> str:
        return self.name


def _pointwise(names: str) -> list[Op]:
    return [Op(name, POINTWISE, shapes.pointwise, factors.pointwise) for name in names.split()]


def _reduction(name: str) -> Op:
    return Op(name, REDUCTION, shapes.reduction, factors.reduction, ReductionAttrs, combine=name)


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
WELFORD = Op("welford", REDUCTION, shapes.welford, factors.welford, ReductionAttrs)
# What takes one more element into each reduction.
STEPS = {SUM: ADD, PROD: MUL, MAX: MAXIMUM, MIN: MINIMUM}

SET = Op("set", VIEW, shapes.pointwise, factors.pointwise)
SEGMENT_SET = Op("segment_set", VIEW, shapes.pointwise, factors.pointwise)
BROADCAST = Op("broadcast", VIEW, None, factors.reshape)
SQUEEZE = Op("squeeze", VIEW, None, factors.reshape)
RESHAPE = Op("reshape", VIEW, None, factors.reshape)
EXPAND = Op("expand", VIEW, None, factors.pointwise)
PERMUTE = Op("permute", VIEW, shapes.permute, factors.permute, AxesAttrs)
SLICE = Op("slice", VIEW, None, factors.resize, SliceAttrs)
# A rank's part of a tensor that it holds more of. Only localized Fusions have it.
PICK = Op("pick", VIEW, None, factors.whole, FormulaAttrs)

COPY = Op("copy", POINTWISE, shapes.pointwise, factors.pointwise)
FULL = Op("full", POINTWISE, None, factors.pointwise)
# A copy whose memory order is `axes`, or that of a second operand, which it does not read.
ORDERED_COPY = Op(
    "ordered_copy", INDEXED, None, factors.ordered_copy, AxesAttrs, fixes_memory_order=True
)
# Global positions. It does not read its operand, if it has one, but is sharded like it.
IOTA = Op("iota", INDEXED, None, factors.pointwise, FormulaAttrs)
CAT = Op("cat", INDEXED, shapes.cat, factors.resize, AxisAttrs)
_gather = partial(Op, attrs=IndexAttrs, combine="sum", priority=(1, 0))
# Operands: indices of any rank, then the tensor whose axis they replace.
INDEX_SELECT = _gather("index_select", INDEXED, shapes.index_select, factors.index_select)
# Operands: indices, then a tensor of their shape but for one axis.
GATHER = _gather("gather", INDEXED, shapes.gather, factors.gather)
GATHERS = (INDEX_SELECT, GATHER)
# Operands: indices, updates of their shape, and the tensor that those are put in or added to.
SCATTER = Op("scatter", INDEXED, shapes.scatter, factors.scatter, IndexAttrs)
SCATTER_ADD = replace(SCATTER, name="scatter_add", accumulator=2)
SCATTERS = (SCATTER, SCATTER_ADD)
ONE_HOT = Op("one_hot", INDEXED, None, factors.one_hot)
# Operands: a value, which is the result, and a condition, without which the kernel fails. Only the
# PyTorch front end records it.
CHECK = Op("check", INDEXED, shapes.pointwise, factors.pointwise, CheckAttrs)
# From CSR row pointers, the row of each stored entry.
CSR_ROWS = Op("csr_rows", INDEXED, None, factors.whole)
# Operands: a value, and the input of the Fusion that it is written into.
ASSIGN = Op("assign", INDEXED, shapes.assign, factors.pointwise, priority=(1, 0), updates=1)
# Sums over leading axes into a new first axis, whose entries add up to the whole sum. How the rows
# are dealt to those entries is the kernel's choice. Only localized Fusions have it.
SUM_IN_PARTS = Op("sum_in_parts", INDEXED, None, factors.whole, ReductionAttrs)

_on_shards = partial(Op, shape=None, factors=factors.whole, is_on_shards=True)
# Between a sharded axis and two: one for the ranks, and one for a rank's shard. `stack_shards` pads
# the shards with its second operand. Neither moves data, as their tensors are laid out for them.
STACK_SHARDS = _on_shards("stack_shards", INDEXED, factors=factors.restack, attrs=AxisAttrs)
UNSTACK_SHARDS = replace(STACK_SHARDS, name="unstack_shards")
# Lays a rank's shards end to end, for one collective to carry; and finds one of them again.
PACK_SHARDS = _on_shards("pack_shards", LIBRARY, attrs=PackAttrs)
UNPACK_SHARD = _on_shards("unpack_shard", INDEXED, attrs=SliceAttrs)
# In a loop's first step its operand, which is from outside; and then what `next` was given.
CARRY = _on_shards("carry", INDEXED, factors=factors.pointwise)
# Operands: a carry, and its value for the next step, which nothing else reads. The result is the
# last such value.
NEXT = replace(CARRY, name="next")
# Inside a loop: copies a step's chunk into a tensor, which is whole when the loop ends.
JOIN_STEP = _on_shards("join_step", LIBRARY, attrs=AxisAttrs)
# Inside a loop: hands a step's term to the call's Courier. The result stands for their sum.
DELIVER_STEP = replace(CARRY, name="deliver_step")
OF_LOOPS = (CARRY, NEXT, JOIN_STEP, DELIVER_STEP)
# The same from all the chunks at once, as files of version 1 have it. Each rank runs either as a
# COPY_CHUNKS.
JOIN_CHUNKS = replace(JOIN_STEP, name="join_chunks")
COPY_CHUNKS = Op("copy_chunks", LIBRARY, None, factors.whole, ForeignAttrs)
# A rank's own partial result, without the axis for the ranks. A ring adds these up.
OWN_PART = _on_shards("own_part", INDEXED)
# Reads a grouping's offsets on the host, which gives its RaggedLevels their row counts.
COUNT_ROWS = _on_shards("count_loads", LIBRARY, attrs=RowCountAttrs)
# By the op that each one does to rows which lie on other ranks: all-to-alls whose counts are data.
# Operands: the rows, indices, and for a scatter the tensor that it starts from. The indices are
# replicated, or sharded as the rows that they list: a gather's result, or a scatter's operand.
ROUTED = {
    op: Op(f"routed_{op}", LIBRARY, None, factors.whole, is_routed=True)
    for op in (INDEX_SELECT, *SCATTERS)
}
# Sorts a sharded list of integers. A row of the result has a value and the position that it had.
ROUTED_SORT = _on_shards("routed_sort", LIBRARY, is_routed=True)

_product = partial(Op, attrs=ProductAttrs, combine="sum")
LINEAR = _product("linear", LIBRARY, shapes.linear, factors.linear, addend=2, priority=(1, 2, 0))
MATMUL = _product("matmul", LIBRARY, shapes.matmul, factors.matmul, priority=(1, 0))
# Operands: query, key, value; perhaps a mask (Bool, or added to the scores); with dropout, a seed.
# Results: the output and the log-sum-exp. See attention_roles.py.
ATTENTION = Op("attention", LIBRARY, shapes.attention, factors.attention, AttentionAttrs)
# After the value come the output's gradient, and usually the forward's two results.
ATTENTION_BACKWARD = replace(
    ATTENTION,
    name="attention_backward",
    shape=shapes.attention_backward,
    factors=factors.attention_backward,
)
# Queries against one block of the keys. Operands as for attention; both results are widened.
# With a mask that is added, a third has how many times the log-sum-exp's exponential counts.
ATTENTION_BLOCK = Op("attention_block", LIBRARY, None, factors.heads, AttentionAttrs)
# Operands as for attention_backward, with the results of the whole attention.
ATTENTION_BLOCK_BACKWARD = replace(ATTENTION_BLOCK, name="attention_block_backward")
# Operands: two matrices, and where each group ends.
GROUPED_MM = Op(
    "grouped_mm",
    LIBRARY,
    shapes.grouped_mm,
    factors.grouped_mm,
    GroupedProductAttrs,
    combine="sum",
    priority=(1, 0, 2),
)
# By the reduction that each one runs.
SCANS = {
    op: Op(f"cum{op}", LIBRARY, shapes.pointwise, factors.scan, AxisAttrs)
    for op in (SUM, PROD, MAX, MIN)
}
# The first `count` values in sorted order, and their indices. Equal values keep their order.
TOPK = Op("topk", LIBRARY, shapes.topk, factors.topk, TopKAttrs)
# An op of torch's that has no row here. Only the PyTorch front end records it.
TORCH = Op("torch", LIBRARY, None, factors.foreign, ForeignAttrs, combine="sum")
# A number from torch's generator: new for each call, and the same on every rank. With a `number` it
# is one op's own, and the host knows it, as torch's random ops need.
SEED = Op("seed", LIBRARY, None, factors.whole, SeedAttrs)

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
