"""The forms and edge cases of ops that the rows of op_table.py leave out."""

import math

import pytest
import torch
import torch.nn.functional as F

from shardfuse import DataType, FusionDefinition
from shardfuse.runtime.reference.evaluate import evaluate_reference


def check(define, expected, *inputs, **tolerances):
    """Both the kernels and the reference evaluator must give `expected`."""
    with FusionDefinition() as fd:
        made = define(fd.ops, *map(fd.from_pytorch, inputs))
        for output in made if isinstance(made, list | tuple) else [made]:
            fd.add_output(output)
    wanted = list(expected) if isinstance(expected, list | tuple) else [expected]
    for outputs in (fd.execute(inputs), evaluate_reference(fd.fusion, inputs)):
        torch.testing.assert_close(outputs, wanted, equal_nan=True, **tolerances)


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
        (([2], DataType.Float8_e5m2), ([2], DataType.Half), DataType.Float),
        (([2], DataType.Half), 1j, DataType.ComplexFloat),
        (1, 1j, DataType.ComplexDouble),
    ],
)
def test_promotion(left, right, result):
    fd = FusionDefinition()
    a, b = (
        fd.define_tensor(x[0], dtype=x[1]) if isinstance(x, tuple) else x for x in (left, right)
    )
    assert fd.ops.add(a, b).dtype() is result


def test_a_constant_is_rounded_before_it_is_compared_with_a_half():
    x = torch.tensor([0.1, 0.2]).half()
    check(lambda ops, x: [ops.eq(x, 0.1), ops.lt(x, 0.1)], [x == 0.1, x < 0.1], x)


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
