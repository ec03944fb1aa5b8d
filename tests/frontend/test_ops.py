"""Each op against PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F

from shardfuse import DataType, FusionDefinition
from shardfuse.ir import ops as table
from shardfuse.runtime.reference import evaluate_reference

UNARY = [*(op.name for op in (*table.FLOATING_UNARY, *table.ROUNDING)), "neg", "abs", "relu"]
UNARY += ["silu", "isnan", "isinf", "isfinite", "logical_not"]
BINARY = ["add", "sub", "mul", "minimum", "maximum", "eq", "ne", "lt", "le", "gt", "ge"]
BINARY += ["fmod", "remainder", "pow", "atan2", "truediv", "div", "logical_and", "logical_or"]
BITWISE = ["bitwise_and", "bitwise_or", "bitwise_xor"]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, 100.0, -100.0, 1e-30, math.inf, -math.inf, math.nan]


def check(define, expected, *inputs, **tolerances):
    """Both the kernels and the reference evaluator must give `expected`."""
    with FusionDefinition() as fd:
        made = define(fd.ops, *map(fd.from_pytorch, inputs))
        for output in made if isinstance(made, list | tuple) else [made]:
            fd.add_output(output)
    wanted = list(expected) if isinstance(expected, list | tuple) else [expected]
    for outputs in (fd.execute(inputs), evaluate_reference(fd.fusion, inputs)):
        torch.testing.assert_close(outputs, wanted, equal_nan=True, **tolerances)


def in_torch(name, *inputs):
    if name == "div" and not inputs[0].is_floating_point():
        return torch.div(*inputs, rounding_mode="trunc")
    return (F.silu if name == "silu" else getattr(torch, name.replace("truediv", "div")))(*inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_unary(dtype):
    x = torch.cat([torch.randn(200) * 3, torch.tensor(SPECIAL)]).to(dtype)
    check(lambda ops, x: [getattr(ops, n)(x) for n in UNARY], [in_torch(n, x) for n in UNARY], x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32, torch.int64], ids=str)
def test_binary(dtype):
    numbers = SPECIAL if dtype.is_floating_point else [-7, -2, -1, 1, 2, 5, 30]
    a, b = torch.cartesian_prod(*[torch.tensor(numbers, dtype=dtype)] * 2).unbind(1)
    names = BINARY if dtype.is_floating_point else BINARY + BITWISE
    expected = [in_torch(name, a, b) for name in names]
    if dtype is torch.float32:  # torch's vectorised fmod overflows on 100 % 1e-30
        for name in ("fmod", "remainder"):
            expected[names.index(name)] = in_torch(name, a.double(), b.double()).float()
    check(lambda ops, a, b: [getattr(ops, name)(a, b) for name in names], expected, a, b)


def test_bools():
    a, b = torch.cartesian_prod(*[torch.tensor([False, True])] * 2).unbind(1)
    names = ["add", "mul", "maximum", "lt", *BITWISE]
    check(
        lambda ops, a, b: [ops.bitwise_not(a), *(getattr(ops, name)(a, b) for name in names)],
        [~a, *(in_torch(name, a, b) for name in names)],
        *(a, b),
    )


def test_ops_of_more_operands():
    a, b, c = torch.randn(3, 4, 5)
    check(
        lambda ops, a, b, c: [
            ops.where(ops.gt(a, 0), b, -math.inf),
            ops.where(ops.gt(a, 0), 1.0, 2),
            ops.clamp(a, -0.5, 0.25),
            ops.lerp(a, b, c),
            ops.addcmul(a, b, c, 0.1),
            ops.pow(a, 3),
        ],
        [
            torch.where(a > 0, b, -math.inf),
            torch.where(a > 0, 1.0, 2),
            a.clamp(-0.5, 0.25),
            a.lerp(b, c),
            a.addcmul(b, c, value=0.1),
            a**3,
        ],
        *(a, b, c),
    )


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        (([2], DataType.Half), ([2], DataType.Half), DataType.Float),
        (([2], DataType.Int32), ([2], DataType.Int), DataType.Int),
        (([2], DataType.Int32), ([], DataType.Int), DataType.Int32),
        (([2], DataType.Float), ([], DataType.Double), DataType.Float),
        (([2], DataType.Int), ([], DataType.Double), DataType.Double),
        (([2], DataType.Int32), 7, DataType.Int32),
        (([2], DataType.Int), 0.5, DataType.Float),
        (([2], DataType.Bool), 1, DataType.Int),
        (([], DataType.Float), 0.5, DataType.Float),
        (1, 0.5, DataType.Double),
    ],
)
def test_promotion(left, right, result):
    fd = FusionDefinition()
    a, b = (
        fd.define_tensor(x[0], dtype=x[1]) if isinstance(x, tuple) else x for x in (left, right)
    )
    assert fd.ops.add(a, b).dtype() is result


def test_halves_keep_their_type_where_nvfuser_does():
    x = torch.randn(3, 40).bfloat16()
    check(
        lambda ops, x: [ops.relu(x), ops.silu(x), ops.abs(x), ops.sum(x, [1]), ops.add(x, x)],
        [x.relu(), F.silu(x), x.abs(), x.sum(1), x.float() * 2],
        x,
    )


def test_a_constant_is_rounded_before_it_is_compared_with_a_half():
    x = torch.tensor([0.1, 0.2]).half()
    check(lambda ops, x: [ops.eq(x, 0.1), ops.lt(x, 0.1)], [x == 0.1, x < 0.1], x)


def test_casts():
    x = torch.tensor([0.0, -1.7, 2.5, 300.9, 1e-3], dtype=torch.float64)
    names = {"Float": "float32", "Half": "float16", "Int32": "int32", "Bool": "bool"}
    check(
        lambda ops, x: [ops.cast(ops.cast(x, DataType[name]), DataType.Double) for name in names],
        [x.to(getattr(torch, name)).double() for name in names.values()],
        x,
        rtol=0,
        atol=0,
    )


@pytest.mark.parametrize("dims", [[0], [-1], [0, 2], [0, 1, 2]], ids=str)
@pytest.mark.parametrize("keepdim", [False, True])
def test_reductions(dims, keepdim):
    x = torch.randn(3, 4, 5, dtype=torch.float64)
    check(
        lambda ops, x: [
            *(reduce(x, dims, keepdim) for reduce in (ops.sum, ops.max, ops.min)),
            *ops.var_mean(x, dims, keepdim=keepdim),
            ops.sum(ops.gt(x, 0), dims, keepdim),
        ],
        [
            *(reduce(x, dims, keepdim) for reduce in (torch.sum, torch.amax, torch.amin)),
            *torch.var_mean(x, dims, keepdim=keepdim),
            (x > 0).sum(dims, keepdim),
        ],
        x,
    )


def test_other_forms_of_reduction():
    x = torch.randn(3, 1, 4)
    check(
        lambda ops, x: [
            ops.sum(x),
            ops.prod(x, dim=2),
            ops.sum(x, 1),
            ops.sum(x, dtype=DataType.Int),
        ],
        [x.sum(), x.prod(2), x.sum(1), x.long().sum()],
        x,
    )


def test_shape_ops():
    x = torch.randn(2, 6, 4)
    check(
        lambda ops, x: [
            ops.reshape(ops.permute(x, [2, 0, 1]), [-1, x.size(1)]),
            ops.slice(x, [0, 1, 2], [x.size(0), 4, 99]),
            ops.cat([x, ops.neg(x), x], -2),
            ops.cat([x] * 70, 0),
            ops.broadcast_in_dim(x, [2, 3, 6, 4], [0, 2, -1]),
            ops.squeeze(ops.broadcast(x, [True, False, False, False]), [0]),
            ops.add(x, ops.slice(x, [0, 2, 0], [2, 3, 4])),
            ops.full([x.size(1), 2], 1.5, DataType.Half),
            ops.iota(ops.mul(x.size(0), 3), 10, -2),
        ],
        [
            x.permute(2, 0, 1).reshape(-1, 6),
            x[:, 1:4, 2:],
            torch.cat([x, -x, x], -2),
            torch.cat([x] * 70),
            x[:, None].expand(2, 3, 6, 4),
            x,
            x + x[:, 2:3],
            torch.full([6, 2], 1.5, dtype=torch.half),
            torch.arange(10, -2, -2),
        ],
        x,
    )


@pytest.mark.parametrize(
    "shapes", [([4], [4]), ([3, 4], [4]), ([4], [2, 4, 5]), ([2, 1, 3, 4], [6, 4, 5])], ids=str
)
def test_matmul(shapes):
    a, b = map(torch.randn, shapes)
    check(lambda ops, a, b: ops.neg(ops.matmul(a, b)), -(a @ b), a, b)


def test_linear():
    x, weights, biases = torch.randn(2, 3, 4), torch.randn(2, 5, 4), torch.randn(2, 5)
    stacked = torch.stack([F.linear(x, w, b) for w, b in zip(weights, biases, strict=True)])
    check(lambda ops, *args: ops.linear(*args), stacked[0], x, weights[0], biases[0])
    check(lambda ops, *args: ops.linear(*args), stacked, x, weights, biases)


def test_embedding():
    indices, table = torch.randint(7, (2, 5), dtype=torch.int32), torch.randn(7, 3)
    check(
        lambda ops, i, t: [ops.embedding_fwd(i, t), ops.embedding_fwd(i, t, max_norm=1.0)],
        [table[indices], F.embedding(indices, table.clone(), max_norm=1.0)],
        *(indices, table),
    )


def test_gathers():
    x, index = torch.randn(4, 5, 6), torch.randint(5, (3, 7, 6))
    check(
        lambda ops, x, index, row, line: [
            ops.gather(x, index, 1),
            ops.take_along_axis(x, row, -2),
            ops.index_select(x, line, 2),
            ops.one_hot(line, 5),
        ],
        [
            x.gather(1, index),
            x.take_along_dim(index[:1], -2),
            x.index_select(2, index[0, 0]),
            F.one_hot(index[0, 0], 5),
        ],
        *(x, index, index[:1], index[0, 0]),
    )


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.int32, torch.int64], ids=str
)
def test_scatters(dtype):
    x, src = torch.randint(9, (4, 6)).to(dtype), torch.randint(9, (50, 7)).to(dtype)
    index, before = torch.randint(4, (40, 6)), x.clone()
    ids = torch.randint(5, (50,))
    check(
        lambda ops, x, index, src, ids: [
            ops.scatter_add(x, index, src, 0),
            ops.segment_sum(src, ids, 6),
        ],
        [x.scatter_add(0, index, src), src.new_zeros(6, 7).index_add(0, ids, src)],
        *(x, index, src, ids),
    )
    assert torch.equal(x, before)


def test_csr():
    dense, pattern = torch.randn(6, 5), torch.rand(6, 5) < 0.5
    pattern[[0, 3, 5]] = False
    indptr = torch.cat([torch.zeros(1), pattern.sum(1).cumsum(0)]).int()

    def gather_and_sum(ops, indptr, indices, dense):
        return [values := ops.csr_gather(indptr, indices, dense), ops.csr_row_sum(indptr, values)]

    expected = [dense[pattern], (dense * pattern).sum(1)]
    check(gather_and_sum, expected, indptr, pattern.nonzero()[:, 1], dense)


@pytest.mark.parametrize("columns", [5, 0])
def test_any_and_all(columns):
    x = torch.randint(3, (20, columns)) * 0.5
    check(lambda ops, x: [ops.any(x, [1]), ops.all(x, [1])], [x.any(1), x.all(1)], x)


@pytest.mark.parametrize(
    ("shape", "axis"), [((3, 70), 1), ((70, 3), 0), ((2, 300_000), 1), ((3, 1), 1)]
)
def test_welford(shape, axis):
    x = torch.randn(shape) + 10
    variance, mean = torch.var_mean(x.double(), axis, correction=0)
    count = torch.full(mean.shape, shape[axis])
    check(
        lambda ops, x: ops.welford(x, [axis]), [mean.float(), (variance * count).float(), count], x
    )


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("extras", [(), ("bias",), ("mask",), ("bias", "mask")], ids=str)
def test_attention(causal, extras):
    query, key, value = torch.randn(3, 2, 3, 6, 4)
    given = {
        "bias": torch.randn(6, 6),
        "mask": (torch.rand(2, 1, 6, 6) < 0.6) | torch.eye(6).bool(),
    }
    scores = query @ key.mT * 0.3 + (given["bias"] if "bias" in extras else 0)
    scores = scores.masked_fill(~given["mask"], -math.inf) if "mask" in extras else scores
    scores = scores.masked_fill(torch.ones(6, 6).triu(1).bool(), -math.inf) if causal else scores

    def attend(ops, query, key, value, *rest):
        named = dict(zip(extras, rest, strict=True))
        return ops.sdpfa_fwd(query, key, value, is_causal=causal, scale=0.3, **named)[:2]

    expected = [scores.softmax(-1) @ value, scores.logsumexp(-1)]
    check(attend, expected, query, key, value, *(given[name] for name in extras))
