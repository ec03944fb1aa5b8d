import itertools

import torch
import torch.nn.functional as F

import shardfuse as sf
from tests.frontend.pytorch.one_device import as_on_one_device
from tests.frontend.pytorch.ranks import drawn, on_ranks

TARGET = torch.tensor([3, 0, -100, 6, 3])


@as_on_one_device()
def test_the_gradient_of_cross_entropy(on):
    logits, weights, upstream = drawn((5, 7), (7,), (5,))
    leaf = on.shard(logits, None, "x").requires_grad_()

    def losses(x):
        cases = itertools.product(["mean", "sum", "none"], [None, weights.abs()])
        found = [F.cross_entropy(x, TARGET, w, reduction=how) * upstream for how, w in cases]
        return [*found, F.cross_entropy(x, TARGET.clamp(min=0), ignore_index=3)]

    sum(x.sum() * n for n, x in enumerate(on.compile(losses)(leaf), 1)).backward()
    return leaf.grad


def test_it_takes_one_kernel():
    plan = sf.compile(F.cross_entropy).explain(torch.empty(5, 7, requires_grad=True), TARGET)
    assert len(plan.backward.kernels) == 1


def test_the_forward_reads_the_logits_once_and_writes_their_log_softmax_once():
    def loss(hidden, head):
        with torch.autocast("cpu", torch.bfloat16):
            logits = F.linear(hidden, head)
            return F.cross_entropy(logits.float().view(-1, 96), TARGET.repeat(20)), logits

    hidden, head = (torch.empty(x, requires_grad=True) for x in ([1, 100, 2], [96, 2]))
    kernels = sf.compile(loss).explain(hidden, head).kernels
    assert sum(x.bytes_moved for x in kernels) < (2 + 4 + 1) * 100 * 96


@on_ranks(2)
def test_no_rank_makes_the_whole_one_hot_of_sharded_classes():
    mesh, (logits,) = sf.DeviceMesh([0, 1], ["x"]), drawn((5, 14))
    leaf = sf.shard(logits, mesh, sf.P(None, "x")).requires_grad_()
    backward = sf.compile(F.cross_entropy).explain(leaf, TARGET).backward
    shapes = {shape for kernel in backward.kernels for shape in kernel.shapes}
    assert (5, 7) in shapes and (5, 14) not in shapes
