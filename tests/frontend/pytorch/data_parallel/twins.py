"""A data-parallel model on simulated ranks, beside a plain one that sees every replica's batch."""

import copy

import torch
from torch import nn

import shardfuse as sf
from shardfuse import P
from shardfuse.multidevice import Communicator
from tests.frontend.pytorch.one_device import filled, whole
from tests.frontend.pytorch.ranks import drawn

PAIR = sf.DeviceMesh([0, 1], ["dp"])
FSDP = {"*weight": P("dp", stored="dp")}


def mlp():
    return filled(nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 5)).double())


def rank():
    return Communicator.instance().rank()


def rows(count, seed=0):
    return drawn((count, 6), seed=seed)[0]


def gradients(model):
    return {name: whole(x.grad) for name, x in model.named_parameters() if x.grad is not None}


def square_loss(model, batch):
    return model(batch).square().sum()


class Twins:
    def __init__(self, module, plan, mesh=PAIR, data_parallel="dp", **options):
        self.plain = copy.deepcopy(module)
        self.parallel = sf.parallelize(module, mesh, plan, data_parallel=data_parallel, **options)
        self.replica = self.parallel.forward.model.replica

    def backward(self, batches, loss=square_loss):
        """`batches` has one for each replica."""
        own = loss(self.parallel, batches[self.replica.number])
        own.backward()
        expected = [loss(self.plain, batch) for batch in batches]
        (sum(expected) / len(batches)).backward()
        assert type(own) is torch.Tensor
        torch.testing.assert_close(own, expected[self.replica.number])

    def assert_same_gradients(self, **tolerances):
        torch.testing.assert_close(gradients(self.parallel), gradients(self.plain), **tolerances)

    def zero_grad(self, **how):
        self.parallel.zero_grad(**how)
        self.plain.zero_grad(**how)

    def captures(self):
        return self.parallel.forward._function().capture_count
