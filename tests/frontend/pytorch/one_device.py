"""Runs one program twice, under shardfuse and under plain torch, and compares what it returns."""

import copy
import warnings

import torch

import shardfuse as sf
from shardfuse.multidevice.simulator import simulate

PAIR = sf.DeviceMesh([0, 1], names=["x"])


class Plain:
    """PyTorch on one device, under shardfuse's names."""

    compile = staticmethod(lambda function, **options: function)
    shard = staticmethod(lambda tensor, *entries: copy.deepcopy(tensor))
    parallelize = staticmethod(lambda module, plan, **options: copy.deepcopy(module))


class Sharded:
    def __init__(self, mesh, **options):
        self.mesh, self.options, self.compiled = mesh, options, []

    def compile(self, function, **options):
        self.compiled.append(sf.compile(function, **self.options, **options))
        return self.compiled[-1]

    def shard(self, tensor, *entries):
        return sf.shard(tensor, self.mesh, sf.P(*entries))

    def parallelize(self, module, plan, **options):
        parallel = sf.parallelize(module, self.mesh, plan, **self.options, **options)
        self.compiled.append(parallel.forward)
        return parallel


def whole(value):
    """A plain copy of the value as it is now."""
    if isinstance(value, list | tuple):
        return [whole(item) for item in value]
    if isinstance(value, dict):
        return {key: whole(item) for key, item in value.items()}
    if isinstance(value, sf.ShardedTensor):
        return value.detach().full()
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def as_on_one_device(*, ranks=2, captures=None, op_by_op=None, breaks=False):
    """Makes a test of a program, which takes a `Plain` or a `Sharded`.

    It must be captured whole, at most `captures` times, unless `op_by_op` is in the warning's text,
    or its graph `breaks`.
    A program that changes globals takes one rank, as simulated ranks share them.
    """

    def decorate(program):
        def test():
            expected = whole(program(Plain))

            def run(_):
                mesh = sf.DeviceMesh(range(ranks), ["x"])
                on = Sharded(mesh, fullgraph=op_by_op is None and not breaks)
                torch.testing.assert_close(whole(program(on)), expected)
                counts = [x._functions.own().capture_count for x in on.compiled]
                assert captures is None or sum(counts) == captures

            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                simulate(ranks, run)
            slow = [str(x.message) for x in caught if "op by op" in str(x.message)]
            assert len(slow) == (ranks if op_by_op else 0) and all(op_by_op in x for x in slow), (
                slow
            )

        return test

    return decorate


def filled(module):
    """With the same weights on every rank."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.copy_(torch.randn(parameter.shape, generator=generator))
    return module
