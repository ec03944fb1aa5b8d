"""A row for each method of `fd.ops`: the types it takes and gives, and the same in PyTorch.

A row's own `ours` takes `fd.ops`, the inputs, and the DataType under test.
"""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F

from shardfuse import DataType
from shardfuse.runtime.torch_types import DATA_TYPES
from tests.frontend.ops.op_rows import (
    ALL,
    BOOL,
    COMPLEX,
    FLOATS,
    FULL_FLOATS,
    HALVES,
    INTEGERS,
    NUMBERS,
    REAL,
    SHAPE,
    TORCH_INTEGERS,
    Input,
    Row,
    always,
    among,
    edgy,
    floating,
    same,
    smooth,
    summed,
    widened,
)

TRUTH, INDEX, FLOAT = always(torch.bool), always(torch.int64), always(torch.float32)
REAL_NUMBERS = FLOATS + INTEGERS
SORTABLE = FLOATS + TORCH_INTEGERS + BOOL
MULTIPLIED = FULL_FLOATS + HALVES + TORCH_INTEGERS + COMPLEX


def listed(name, *numbers):
    return Input(name, lambda *_: torch.tensor(numbers), (len(numbers),), torch.int32)


def exact(name, *shape, dtype=None):
    """Sums of products of these are exact in every type that is multiplied, in any order."""
    return Input(name, among(-2, -1, 0, 1, 2), shape, dtype)


def not_finite(count, dtype, generator):
    if dtype not in COMPLEX:
        return edgy(count, dtype, generator)
    return torch.complex(*edgy(2 * count, dtype.to_real(), generator).reshape(2, -1).round())


X, Y, WILD = Input("x", edgy), Input("y", edgy), Input("wild", not_finite)
A, B, C = (Input(name, smooth) for name in "abc")
TIED = Input("tied", among(-2, -1, -1, 0, 1, 1, 2, 3))
FACTORS = Input("factors", among(-1, 1, 1, 1, 2))
DIVISOR = Input("divisor", among(-7, -2, 1, 2, 3, 5, 30))  # torch would stop at 0, or at MIN / -1
COUNT = Input("count", among(-1, 0, 1, 2, 7, 8, 15, 16, 31, 32, 63, 64))
MASK = Input("mask", among(0, 1), dtype=torch.bool)
PLACES = Input("places", among(0, 1, 2, 3, 4), (3, 9, 7), torch.int64)
CLASSES = Input("classes", among(-100, 0, 3, 4), (3, 7), torch.int64)
IDS = listed("ids", 2, 0, 2)


def named(names, takes, gives, *inputs):
    """Ops that torch has under the same names."""
    return [Row(name, takes, gives, inputs, getattr(torch, name)) for name in names.split()]


def rounding(name):
    function = getattr(torch, name)
    return Row(name, REAL, same, (X,), lambda x: function(x) if x.is_floating_point() else x)


def in_double(function):
    """torch's float32 fmod overflows where the quotient would."""
    return lambda *xs: function(*(x.double() if x.is_floating_point() else x for x in xs))


def inexact(x):
    return x.to(floating(x.dtype))


def numeric(x):
    return x.byte() if x.dtype is torch.bool else x


def erfcinv(x):
    return -torch.special.ndtri(inexact(x).double() / 2) / math.sqrt(2)


def divide(x, y):
    return torch.div(x, y, rounding_mode="trunc" if x.dtype in INTEGERS else None)


def logical_right_shift(x, count):
    """Bit by bit, as torch has only the arithmetic shift."""
    for step in range(64):
        x = torch.where((count < 0) | (count > step), (x >> 1) & torch.iinfo(x.dtype).max, x)
    return x


def next_and_step(x, y):
    """The step is far below any tolerance, so its direction and exponent are compared too."""
    step = (after := inexact(x).nextafter(inexact(y))) - inexact(x)
    return after, step.sign(), step.abs().log2()


def our_next_and_step(ops, x, y, _):
    step = ops.sub(after := ops.nextafter(x, y), x)
    return after, ops.sign(step), ops.log2(ops.abs(step))


def casts(x):
    return [x.to(t) if t in COMPLEX + BOOL else x.real.to(t) for t in ALL]


def cast_to_all(ops, x, _):
    return [ops.cast(x, DATA_TYPES[dtype]) for dtype in ALL]


UNARY = [
    *named("exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal", ALL, floating, X),
    *named("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh sigmoid", ALL, floating, X),
    *named("erf erfc erfinv lgamma", REAL, floating, X),
    Row("erfcinv", REAL, floating, (X,), erfcinv),
    *map(rounding, ("ceil", "floor", "round", "trunc")),
    Row("frac", REAL_NUMBERS, same, (X,), lambda x: x.frac() if x.is_floating_point() else x * 0),
    Row("abs", ALL, torch.dtype.to_real, (X,), lambda x: numeric(x).abs()),
    Row("relu", REAL, same, (X,), lambda x: numeric(x).relu()),
    Row("silu", ALL, lambda t: t if t in FLOATS else floating(t), (X,), lambda x: x * x.sigmoid()),
    *named("neg", NUMBERS, widened, X),
    *named("sign", REAL, same, X),
    *named("bitwise_not", INTEGERS + BOOL, same, X),
    *named("real", ALL, torch.dtype.to_real, X),
    *named("imag", COMPLEX, torch.dtype.to_real, X),
    *named("isnan isinf isfinite isreal logical_not", ALL, TRUTH, WILD),
    *named("isposinf isneginf signbit", REAL, TRUTH, WILD),
]

BINARY = [
    *named("add mul", ALL, widened, X, Y),
    *named("sub", NUMBERS, widened, X, Y),
    *named("pow", NUMBERS, widened, X, A),
    *named("minimum maximum", REAL, widened, X, Y),
    *named("atan2", REAL, floating, X, Y),
    *named("eq ne logical_and logical_or", ALL, TRUTH, X, Y),
    *named("lt le gt ge", REAL, TRUTH, X, Y),
    *named("bitwise_and bitwise_or bitwise_xor", INTEGERS + BOOL, same, X, Y),
    *named("bitwise_left_shift bitwise_right_shift", INTEGERS, same, X, COUNT),
    # torch.gcd starts with abs, which overflows on the lowest integer.
    Row("gcd", INTEGERS, same, (X, DIVISOR), lambda x, y: torch.gcd(x.fmod(y), y)),
    Row("logical_right_shift", INTEGERS, same, (X, COUNT), logical_right_shift),
    Row("div", NUMBERS, widened, (X, DIVISOR), divide),
    Row("truediv", ALL, floating, (X, Y), torch.true_divide),
    Row("fmod", REAL_NUMBERS, widened, (X, DIVISOR), in_double(torch.fmod)),
    Row("mod", REAL_NUMBERS, widened, (X, DIVISOR), in_double(torch.fmod)),
    Row("remainder", REAL_NUMBERS, widened, (X, DIVISOR), in_double(torch.remainder)),
    Row("nextafter", REAL, floating, (X, Y), next_and_step, ours=our_next_and_step),
    Row(
        "complex", REAL, lambda t: floating(t).to_complex(), (A, B),
        lambda x, y: torch.complex(inexact(x), inexact(y)),
    ),
    Row("where", ALL, same, (MASK, X, Y), torch.where),
    Row("clamp", REAL, same, (X, A, B), lambda *xs: torch.clamp(*map(numeric, xs))),
    Row("threshold", REAL, same, (X,), lambda x: F.threshold(numeric(x), 1, 2), (1, 2)),
    Row(
        "lerp", NUMBERS, widened, (A, B, C),
        lambda a, b, w: a + w * (b - a) if a.dtype in INTEGERS else torch.lerp(a, b, w),
    ),
    Row("addcmul", ALL, widened, (A, B, C, TIED), lambda a, b, c, alpha: a + alpha * b * c),
    Row(
        "cast", ALL, tuple(map(always, ALL)), (Input("castable", among(0, 0.3, 1, 2.5, 99.9)),),
        casts, ours=cast_to_all,
    ),
]  # fmt: skip


def welford(x):
    variance, mean = torch.var_mean(x, (0, 2), correction=0)
    return mean, variance * 21, torch.full_like(mean, 21)


REDUCTIONS = [
    Row("sum", ALL, summed, (TIED,), lambda x: x.sum((0, 2)), ([0, 2],)),
    Row("prod", ALL, summed, (FACTORS,), lambda x: x.prod(2).prod(0), ([0, 2],)),
    Row("max", REAL, same, (X,), lambda x: x.amax(1), ([1],)),
    Row("min", REAL, same, (X,), lambda x: x.amin(1, True), ([1], True)),
    Row("any", ALL, TRUTH, (exact("sparse", 9, 5, 3),), lambda x: x.any(2), ([2],)),
    Row("all", ALL, TRUTH, (exact("sparse", 9, 5, 3),), lambda x: x.all(2), ([2],)),
    Row("argmax", REAL, INDEX, (X,), lambda x: numeric(x).argmax(1), (1,)),
    Row("argmin", REAL, INDEX, (X,), lambda x: numeric(x).argmin(1, True), (1, True)),
    Row("mean", FLOATS + COMPLEX, same, (TIED,), lambda x: x.mean((0, 2)), ([0, 2],)),
    Row("softmax", FLOATS, same, (A,), lambda x: x.softmax(1), (1,)),
    Row("var", FULL_FLOATS, same, (A,), lambda x: x.var((0, 2), correction=0), ([0, 2], 0)),
    Row(
        "var_mean", FULL_FLOATS, same, (A,),
        lambda x: torch.var_mean(x, (0, 2), keepdim=True), ([0, 2], 1, True),
    ),
    Row("welford", FULL_FLOATS, (same, same, INDEX), (A,), welford, ([0, 2],)),
    Row("cross_entropy", FLOATS, same, (A, CLASSES), F.cross_entropy),
]  # fmt: skip

SHAPES = [
    Row("size", ALL, INDEX, (X,), lambda x: torch.tensor(x.size(-2)), (-2,)),
    Row("shape", ALL, INDEX, (X,), lambda x: list(torch.tensor(x.shape))),
    Row("set", ALL, same, (X,), torch.clone),
    Row("segment_set", ALL, same, (X,), torch.clone),
    Row("broadcast", ALL, same, (X,), lambda x: x[:, None], ([False, True, False, False],)),
    Row("expand", ALL, same, (X,), lambda x: x.expand(2, -1, 5, 7), ([2, -1, 5, 7],)),
    Row(
        "broadcast_in_dim", ALL, same, (X,),
        lambda x: x[:, None].expand(3, 2, 5, 7), ([3, 2, 5, 7], [0, 2, -1]),
    ),
    Row("squeeze", ALL, same, (Input("flat", edgy, (5, 1, 7)),), lambda x: x.squeeze(1), ([1],)),
    Row("reshape", ALL, same, (X,), lambda x: x.reshape(7, -1), ([7, -1],)),
    Row("permute", ALL, same, (X,), lambda x: x.permute(2, 0, 1), ([2, 0, 1],)),
    Row("stride_order", ALL, same, (X,), torch.clone, ([0, 2, 1],)),
    Row("slice", ALL, same, (X,), lambda x: x[:, 1:4, 2:], ([0, 1, 2], [3, 4, 99])),
    Row("select", ALL, same, (X,), lambda x: x.select(1, -2), (-2, 1)),
    Row("pad", ALL, same, (X,), lambda x: F.pad(x, [1, -2, 0, 2], value=2), ([1, -2, 0, 2], 2)),
    Row("triu", ALL, same, (X,), lambda x: x.triu(1), (1,)),
    Row(
        "cat", ALL, same, (X, Y), lambda x, y: torch.cat([x, y, x], 1),
        ours=lambda ops, x, y, _: ops.cat([x, y, x], 1),
    ),
    # A new tensor is sharded like the one that it meets.
    Row(
        "full", ALL, same, (MASK, X), lambda mask, x: x.where(mask, torch.full_like(x, 3)),
        ours=lambda ops, mask, x, dtype: ops.where(mask, x, ops.full(SHAPE, 3, dtype)),
    ),
    Row(
        "iota", ALL, same, (MASK, X), lambda mask, x: x.where(mask, torch.arange(1, 15, 2).to(x)),
        ours=lambda ops, mask, x, dtype: ops.where(mask, x, ops.iota(7, 1, 2, dtype)),
    ),
]  # fmt: skip

# Rows 0 and 3 are empty.
INDPTR, COLUMNS = listed("indptr", 0, 0, 2, 5, 5, 7), listed("columns", 1, 6, 0, 3, 4, 2, 6)
MATRIX, HOT = Input("matrix", edgy, (5, 7)), Input("hot", among(0, 1, 3))
ORDER = Input("order", lambda *_: torch.arange(63) * 4 % 5, (3, 3, 7), torch.int64)


def csr_rows(indptr):
    return torch.repeat_interleave(indptr.diff())


INDEXING = [
    Row("index_select", ALL, same, (X, IDS), lambda x, ids: x.index_select(1, ids), (1,)),
    Row("embedding_fwd", ALL, same, (PLACES, MATRIX), F.embedding),
    Row("gather", ALL, same, (X, PLACES), lambda x, index: x.gather(1, index), (1,)),
    Row(
        "take_along_axis", ALL, same, (Input("sheet", edgy, (1, 5, 7)), PLACES),
        lambda x, index: x.take_along_dim(index, 1), (1,),
    ),
    Row("one_hot", INTEGERS, INDEX, (HOT,), lambda x: F.one_hot(x.long(), 5), (5,)),
    Row("scatter", ALL, same, (X, ORDER, Y), lambda x, index, y: x.scatter(1, index, y), (1,)),
    Row(
        "scatter_add", NUMBERS, same, (TIED, PLACES, exact("updates", 3, 9, 7)),
        lambda x, index, y: x.scatter_add(1, index, y), (1,),
    ),
    Row(
        "segment_sum", NUMBERS, same, (TIED, IDS),
        lambda x, ids: x.new_zeros(4, 5, 7).index_add(0, ids, x), (4,),
    ),
    Row(
        "csr_gather", ALL, same, (INDPTR, COLUMNS, MATRIX),
        lambda indptr, columns, x: x[csr_rows(indptr), columns],
    ),
    Row(
        "csr_row_sum", NUMBERS, same, (INDPTR, exact("entries", 7)),
        lambda indptr, x: x.new_zeros(5).index_add(0, csr_rows(indptr), x),
    ),
]  # fmt: skip


def topk(x):
    """torch.topk breaks ties as it likes."""
    return [found[:, :2] for found in x.sort(dim=1, descending=True, stable=True)]


ORDERING = [
    Row("cumsum", ALL, summed, (TIED,), lambda x: x.cumsum(1) + 2, (1, 2)),
    Row("cumprod", ALL, summed, (FACTORS,), lambda x: x.cumprod(1), (1,)),
    Row("cummax", SORTABLE, same, (X,), lambda x: x.cummax(1).values, (1,)),
    Row("cummin", SORTABLE, same, (X,), lambda x: x.cummin(1).values, (1,)),
    Row("topk", SORTABLE, (same, INDEX), (X,), topk, (2, 1)),
    Row("argsort", SORTABLE, INDEX, (X,), lambda x: x.argsort(dim=1, stable=True), (1,)),
]

LEFT, RIGHT, STACK = exact("left", 5, 7), exact("right", 7, 3), exact("stack", 3, 7, 5)
SCALES = exact("row scales", 5, 1, dtype=torch.float32), exact("scale", dtype=torch.float32)


def grouped_mm(x, stack, ends):
    return torch.cat(list(map(torch.matmul, x.tensor_split(ends.tolist()[:-1]), stack)))


PRODUCTS = [
    Row("matmul", MULTIPLIED, same, (exact("batch", *SHAPE), STACK), torch.matmul),
    Row("linear", MULTIPLIED, same, (exact("batch", *SHAPE), LEFT, exact("bias", 5)), F.linear),
    Row("grouped_mm", MULTIPLIED, same, (LEFT, STACK, listed("ends", 2, 2, 5)), grouped_mm),
    Row(
        "scaled_mm", REAL, always(torch.bfloat16), (LEFT, RIGHT, *SCALES),
        lambda x, y, x_scale, y_scale: (x.float() * x_scale) @ (y.float() * y_scale),
        ours=lambda ops, x, y, x_scale, y_scale, _: ops.scaled_mm(x, y, x_scale, y_scale)[0],
    ),
]  # fmt: skip

HEADS = tuple(Input(name, smooth, (3, 3, 5, 7)) for name in ("query", "key", "value", "gradient"))


def attention(query, key, value):
    scores = (query @ key.mT / math.sqrt(7)).masked_fill(torch.ones(5, 5).triu(1) > 0, -math.inf)
    return scores.softmax(-1) @ value, scores.logsumexp(-1)


def attention_backward(ops, query, key, value, gradient, dtype):
    """Where it can, the forward is in Double, so that the backward takes or refuses the type."""
    is_half = dtype in (DataType.Half, DataType.BFloat16)
    wide = (ops.cast(x, dtype if is_half else DataType.Double) for x in (query, key, value))
    output, logsumexp, seed, offset = ops.sdpfa_fwd(*wide, is_causal=True)
    given = (gradient, query, key, value, ops.cast(output, dtype), logsumexp)
    return ops.sdpfa_bwd(*given, None, True, seed, offset, None)


def attention_rows(takes, in_torch, gradients=None):
    def by_autograd(*given):
        return torch.autograd.functional.vjp(lambda *x: in_torch(*x)[0], given[:3], given[3])[1]

    def forward(ops, query, key, value, _):
        return ops.sdpfa_fwd(query, key, value, is_causal=True)[:2]

    return [
        Row("sdpfa_fwd", takes, (same, FLOAT), HEADS[:3], in_torch, ours=forward),
        Row("sdpfa_bwd", takes, same, HEADS, gradients or by_autograd, ours=attention_backward),
    ]


def half_attention(dtype):
    """torch's kernels round the weights of halves, so only they give these last digits."""

    def in_torch(*given):
        halves = (x.to(dtype).contiguous() for x in given)  # or torch would not take its kernel
        output = F.scaled_dot_product_attention(*halves, is_causal=True)
        return output.float(), attention(*given)[1]

    rows = zip(attention_rows((dtype,), in_torch), attention_rows((dtype,), attention), strict=True)
    return [replace(row, exact=defined.theirs) for row, defined in rows]


def half_ring(dtype):
    """A ring keeps the weights in float32, so it is exact but for its rounded output."""

    def gradients(query, key, value, gradient):
        weights, output = (attention(query, key, x)[0] for x in (torch.eye(5), value))
        mean = (gradient * output.to(dtype)).sum(-1, keepdim=True)
        of_scores = weights * (gradient @ value.mT - mean) / math.sqrt(7)
        return of_scores @ key, of_scores.mT @ query, weights.mT @ gradient

    return attention_rows((dtype,), attention, gradients)


ATTENTION = [
    *attention_rows(FULL_FLOATS, attention),
    *(row for dtype in HALVES for row in half_attention(dtype)),
]
ATTENTION_IN_A_RING = [
    *attention_rows(FULL_FLOATS, attention),
    *(row for dtype in HALVES for row in half_ring(dtype)),
]

SAMPLE = Input("sample", smooth, (51, 53, 55))


def random(name, theirs, ours, scale=1):
    """No two generators agree, but their first four moments do, once they are rounded."""

    def in_torch(x):
        draws = theirs(x) * scale
        return [draws.max().sign(), *((draws**n).mean().round() for n in (1, 2, 3, 4))]

    def recorded(ops, x, dtype):
        draws = ours(ops, x, dtype)
        wide = ops.mul(ops.add(draws, ops.mul(x, 0)), scale)  # and so sharded like x
        moments = (ops.round(ops.mean(ops.pow(wide, n))) for n in (1, 2, 3, 4))
        return [ops.sign(ops.max(draws)), *moments]

    return Row(
        name, FULL_FLOATS + HALVES, (same, *[widened] * 4), (SAMPLE,), in_torch, ours=recorded
    )


RANDOM = [
    random("rand_like", torch.rand_like, lambda ops, x, _: ops.rand_like(x), scale=2),
    random("randn_like", torch.randn_like, lambda ops, x, _: ops.randn_like(x)),
    random(
        "uniform", lambda x: torch.empty_like(x).uniform_(-2, 0),
        lambda ops, x, dtype: ops.uniform(-2, 0, x.shape(), dtype=dtype),
    ),
    random(
        "normal", lambda x: torch.empty_like(x).normal_(4, 2),
        lambda ops, x, dtype: ops.normal(4, 2, x.shape(), dtype=dtype), scale=0.25,
    ),
]  # fmt: skip

FP4_OPS = "cutlass_nvfp4_grouped_mm nv_block_quantize nv_grouped_block_quantize"
FP4_OPS += " preprocess_grouped_matmul_input_sf"
REFUSED = [Row(name, (), same, (X,), NotImplemented) for name in FP4_OPS.split()]

# The rows of a family share one fusion, and so, where they can, one kernel.
FAMILIES = {
    "unary": UNARY,
    "binary": BINARY,
    "reductions": REDUCTIONS,
    "shapes": SHAPES,
    "indexing": INDEXING,
    "ordering": ORDERING,
    "products": PRODUCTS,
    "attention": ATTENTION,
    "random": RANDOM,
    "refused": REFUSED,
}
ROWS = [row for family in FAMILIES.values() for row in family]
