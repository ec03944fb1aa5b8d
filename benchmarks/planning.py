"""How planning time grows with the number of ops, on one core.

    python benchmarks/planning.py

A plan is all that a first call does but compile: propagate, decompose, segment, lower and print
each kernel. Exits non-zero if 10,000 ops take over 20 s, or over 15 times as long as 1,000.
"""

import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch

from benchmarks.programs import bias_gelu_tanh, layer_norm
from shardfuse import DeviceMesh, FusionDefinition, ParallelType
from shardfuse.multidevice.execution.executor import Executor
from shardfuse.multidevice.simulator import simulate

HIDDEN, WIDE = 256, 1024


def mlp_layer(fd, x, mesh):
    """Tensor parallel, with an all-reduce."""
    shapes = ([HIDDEN], [HIDDEN], [WIDE, HIDDEN], [WIDE], [HIDDEN, WIDE])
    scale, shift, up, bias, down = map(fd.define_tensor, shapes)
    wide = bias_gelu_tanh(fd.ops, fd.ops.linear(layer_norm(fd.ops, x, scale, shift), up), bias)
    result = fd.ops.add(x, fd.ops.linear(wide, down))
    for weight, axis in ((up, 0), (down, 1)):
        weight.set_device_mesh(mesh)
        weight.outer_split(axis, mesh.size).axis(axis).parallelize(ParallelType.mesh_x)
    return result


def pointwise_step(fd, x, mesh):
    """One unbroken chain: the deepest graph, and the largest groups."""
    return fd.ops.add(fd.ops.tanh(x), x)


def planned(step, op_count):
    """Returns the number of ops, the seconds, and the plan."""
    mesh = DeviceMesh([0, 1])
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, HIDDEN])
        while len(fd.fusion.recorded) < op_count:
            x = step(fd, x, mesh)
        fd.add_output(x)
    shards = [torch.empty(8, HIDDEN, device="meta")]
    for tensor in fd.fusion.inputs()[1:]:
        shape = [n // mesh.size if n == WIDE and tensor.mesh else n for n in tensor.extents]
        shards.append(torch.empty(shape, device="meta"))

    def explain(communicator):
        start = time.perf_counter()
        plan = (
            Executor(fd.fusion, communicator).explain(shards) if communicator.rank() == 0 else None
        )
        return len(fd.fusion.recorded), time.perf_counter() - start, plan

    return simulate(mesh.size, explain)[0]


def main():
    print(f"{'':16}{'ops':>7}{'seconds':>9}{'kernels':>9}{'distinct':>10}")
    too_slow = False
    for step in (mlp_layer, pointwise_step):
        planned(step, 100)  # warms up
        times = []
        for size in (1_000, 10_000):
            ops, seconds, plan = planned(step, size)
            distinct = len({kernel.cpu_source for kernel in plan.kernels})
            print(f"{step.__name__:16}{ops:7}{seconds:9.2f}{len(plan.kernels):9}{distinct:10}")
            times.append(seconds)
        print(f"{'':16}ten times the ops: {times[1] / times[0]:.1f} times as long")
        too_slow |= times[1] > min(20, 15 * times[0])
    return int(too_slow)


if __name__ == "__main__":
    sys.exit(main())
