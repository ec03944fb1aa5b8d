"""A program for each scheduler, and for each way of indexing that it must handle."""

import torch

from benchmarks.programs import PROGRAMS, Program


def rotate_halves(ops, x):
    half = ops.div(x.size(1), 2)
    first, second = ops.slice(x, [0, 0], [x.size(0), half]), ops.slice(x, [0, half], x.shape())
    return ops.mul(ops.cat([ops.neg(second), first], 1), x)


def eager_rotate_halves(x):
    first, second = x.tensor_split([x.shape[1] // 2], 1)
    return torch.cat([-second, first], 1) * x


def gather_rows(ops, x):
    reversed_rows = ops.iota(x.size(0), ops.sub(x.size(0), 1), -1)
    return ops.add(ops.embedding_fwd(reversed_rows, x), x)


def sum_row_pairs(ops, x):
    """Two terms add up alike in either order."""
    return ops.segment_sum(x, ops.div(ops.iota(x.size(0)), 2), x.size(0))


def eager_sum_row_pairs(x):
    return torch.zeros_like(x).index_add(0, torch.arange(len(x), device=x.device) // 2, x)


def column_softmax(ops, x):
    exp = ops.exp(ops.sub(x, ops.max(x, [0], True)))
    return ops.div(exp, ops.sum(exp, [0], True))


SCHEDULER_PROGRAMS = PROGRAMS | {
    "row_sum": Program("m", lambda ops, x: ops.sum(x, [1]), lambda x: x.sum(1)),
    "column_sum": Program("m", lambda ops, x: ops.sum(x, [0]), lambda x: x.sum(0)),
    "total": Program(
        "m", lambda ops, x: ops.div(ops.sum(ops.abs(x)), 64), lambda x: x.abs().sum() / 64
    ),
    "column_softmax": Program("m", column_softmax, lambda x: x.softmax(0), 0),
    "transpose": Program("m", lambda ops, x: ops.neg(ops.permute(x, [1, 0])), lambda x: -x.t()),
    "welford": Program(
        "m",
        lambda ops, x: ops.div(ops.welford(x, [1])[1], 64),
        lambda x: (x - x.mean(1, True)).square().sum(1) / 64,
        1,
    ),
    "segment_sum": Program("m", sum_row_pairs, eager_sum_row_pairs),
    "rotate_halves": Program("m", rotate_halves, eager_rotate_halves),
    "gather_rows": Program("m", gather_rows, lambda x: x.flip(0) + x),
}
