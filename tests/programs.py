"""Seeded random programs, with or without shardings, and ways to run and check them."""

import math
import random
from dataclasses import dataclass

import pytest
import torch

from shardfuse import DataType, DeviceMesh, FusionDefinition, ParallelType, TensorView
from shardfuse.ir.graph.layout import layout_of
from shardfuse.multidevice.execution.executor import Executor
from shardfuse.multidevice.execution.sharding import shard_for_rank
from shardfuse.multidevice.resharding.regions import Region
from shardfuse.multidevice.simulator import simulate
from shardfuse.runtime.reference.evaluate import evaluate_reference
from tests.random_steps import Steps

SIZES = (1, 2, 3, 4, 4, 5, 6, 7, 8, 8, 12, 13)


@dataclass
class Program:
    fd: FusionDefinition
    inputs: list
    expected: list | None = None  # by default, what the reference evaluator gives


def shard(tensor, mesh, *axes):
    """Block-shards tensor axis `axes[i]` over mesh dimension i; None leaves that one out."""
    tensor.set_device_mesh(mesh)
    rest = dict(enumerate(tensor.get_logical_domain()))
    for axis, along, size in zip(axes, mesh.axes, mesh.shape, strict=False):
        if axis is not None:
            position = tensor.get_loop_domain().index(rest[axis])
            tensor.outer_split(position, size).axis(position).parallelize(along)
            rest[axis] = tensor.axis(position + 1)
    return tensor


def seeds(quick, exhaustive):
    rest = (pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(quick, exhaustive))
    return [*range(quick), *rest]


def run_on_rank(program, communicator, **options):
    """Runs this rank's part, checks it against one device, and returns the plan."""
    executor, shards = check_on_rank(program, communicator, **options)
    return executor.explain(shards)


def check_on_rank(program, communicator, spaced=False, exact=False, **executor_options):
    """Returns the executor and its inputs.

    With `spaced`, each shard is every second element of a larger buffer.
    """
    fusion, rank = program.fd.fusion, communicator.rank()
    shards = [
        shard_for_rank(given, value, rank) if getattr(value, "mesh", None) else given
        for value, given in zip(fusion.inputs(), program.inputs, strict=True)
    ]
    if spaced:
        shards = [torch.stack([x, torch.ones_like(x)], -1)[..., 0] for x in shards]
    executor = Executor(fusion, communicator, **executor_options)
    outputs = executor.run(shards)
    expected = program.expected or evaluate_reference(fusion, program.inputs)
    tolerances = {"rtol": 0, "atol": 0} if exact else {}
    layouts = [sharding._layout for sharding in executor.output_shardings()] or [None] * len(
        expected
    )
    sizes = executor.latest.binding.sizes
    for tensor, output, whole, layout in zip(
        fusion.outputs(), outputs, expected, layouts, strict=True
    ):
        if tensor.mesh is not None and not tensor.mesh_is_inherited:
            assert layout.mesh == tensor.mesh
            assert layout.mesh_axes == layout_of(tensor).mesh_axes
        if layout is not None:
            whole = whole[Region.held(layout, whole.shape, rank, sizes).index(whole.device)]
        if layout is None or rank in layout.mesh:
            torch.testing.assert_close(output, whole, equal_nan=True, **tolerances)
        assert output.shape == whole.shape
    return executor, shards


def simulate_program(program, ranks):
    """Returns each rank's plan."""
    return simulate(ranks, lambda communicator: run_on_rank(program, communicator))


def random_program(seed, ranks=1, dtype=DataType.Double, sizes=SIZES, longest=7):
    """Doubles by default, so that the order of a sum never shows at torch's tolerances."""
    return _Builder(random.Random(seed), dtype, sizes).build(ranks, longest)


def scheduled_program(seed, ranks):
    """With many stream axes, and often with stages, experts, rings or products to overlap."""
    return _ScheduledBuilder(random.Random(seed), DataType.Double, SIZES).build(ranks, longest=8)


def random_mesh(rng, ranks, leaves_some_out=False):
    """Of one to four dimensions, some perhaps of size 1, with the ranks in any order."""
    count = rng.randint(1, ranks) if leaves_some_out else ranks
    members = rng.sample(range(ranks), count) if rng.random() < 0.5 else list(range(count))
    shape = []
    for _ in range(rng.choice([0, 0, 1, 1, 2, 3])):
        divisors = [n for n in range(2, count) if count % n == 0]
        shape.append(rng.choice(divisors) if divisors and rng.random() < 0.9 else 1)
        count //= shape[-1]
    shape.insert(rng.randint(0, len(shape)), count)
    return DeviceMesh(torch.tensor(members).reshape(shape))


class _Builder(Steps):
    def build(self, ranks, longest):
        rng = self.rng
        self.pool.append(self.new_input([self.size() for _ in range(rng.randint(1, 3))]))
        for _ in range(rng.randint(1, longest)):
            x = self.pool[-1] if rng.random() < 0.7 else rng.choice(self.pool)
            if (made := rng.choice(self.all)(x, list(self.shapes[x]))) and math.prod(made[1]) < 1e5:
                result = self.ops.cast(made[0], self.dtype)
                self.shapes[result] = tuple(made[1])
                self.pool.append(result)
        for output in dict.fromkeys([self.pool[-1], rng.choice(self.pool)]):
            self.fd.add_output(output)
        if ranks == 1:
            return Program(self.fd, self.inputs)
        expected = evaluate_reference(self.fd.fusion, self.inputs)  # before an rfactor changes it
        self.shard_some(ranks)
        return Program(self.fd, self.inputs, expected)

    def shard_some(self, ranks):
        rng = self.rng
        usual = random_mesh(rng, ranks, leaves_some_out=rng.random() < 0.1)
        for tensor, shape in self.shapes.items():
            is_input = tensor.definition() is None
            if tensor is self.pool[0] or rng.random() < (0.6 if is_input else 0.35):
                mesh = usual if rng.random() < 0.8 else random_mesh(rng, ranks, rng.random() < 0.7)
                if tensor.reduction_axes and rng.random() < 0.4:
                    self.rfactor(tensor, mesh)
                self.shard_one(tensor, mesh, shape, is_input)

    def rfactor(self, tensor, mesh):
        if tensor.definition().op.name in ("sum", "max", "min", "linear", "matmul"):
            at = tensor.get_loop_domain().index(self.rng.choice(tensor.reduction_axes))
            tensor.split(at, mesh.shape[-1], inner_split=self.rng.random() < 0.3)
            partial = tensor.rfactor([at + (self.rng.random() < 0.8)])
            if self.rng.random() < 0.7:
                self.shard_one(partial, mesh, partial.extents, is_input=False)

    def shard_one(self, tensor: TensorView, mesh, shape, is_input):
        """Each mesh axis goes to some loop, in blocks, cyclically, or within parts or heads."""
        rng = self.rng
        tensor.set_device_mesh(mesh)
        # An input's dynamic axis must be even, so it is cut in plain blocks, and only if it can be.
        even = {
            a: n for a, n in zip(tensor.axes, shape, strict=True) if not isinstance(a.size, int)
        }
        even = even if is_input else {}
        for along, ways in zip(mesh.axes, mesh.shape, strict=True):
            loops = tensor.get_loop_domain()
            free = [n for n, axis in enumerate(loops) if axis.parallel_type.name == "serial"]
            if not free or rng.random() < 0.2:
                continue
            at, style = rng.choice(free), rng.random()
            if loops[at] in even:
                if even[loops[at]] % ways == 0:
                    tensor.outer_split(at, ways).axis(at).parallelize(along)
                    even[tensor.axis(at + 1)] = even[loops[at]] // ways
            elif style < 0.6:
                tensor.outer_split(at, ways).axis(at).parallelize(along)
            elif style < 0.7:
                tensor.inner_split(at, ways).axis(at + 1).parallelize(along)
            elif style < 0.8:
                tensor.inner_split(at, 2).outer_split(at, ways).axis(at).parallelize(along)
            elif style < 0.9:
                tensor.inner_split(at, 2).inner_split(at, ways).axis(at + 1).parallelize(along)
            else:
                tensor.outer_split(at, rng.randint(2, 3))
                tensor.outer_split(at + 1, ways).axis(at + 1).parallelize(along)
        free = [
            n for n, a in enumerate(tensor.get_loop_domain()) if a.parallel_type.name == "serial"
        ]
        if free and not is_input and rng.random() < 0.15:
            tensor.outer_split(at := rng.choice(free), rng.randint(2, 3))
            if rng.random() < 0.5:
                tensor.swizzle1d(at, mesh.axes[-1])
            tensor.axis(at).parallelize(ParallelType.stream)


class _ScheduledBuilder(_Builder):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.all += (self.linear, self.matmul, self.attention, self.attention_backward) * 2
        self.all += (self.experts,) * 4
        self.leading = []  # inputs that are best sharded on their first axis

    def experts(self, x, shape):
        if len(shape) != 2 or not shape[0]:
            return None
        ops, rows, groups = self.ops, self.size(), self.rng.randint(2, 6)
        picks = self.new_input([rows], torch.randint(shape[0], [rows], generator=self.generator))
        ends = torch.randint(rows + 1, [groups], generator=self.generator).sort().values
        ends, weights = self.new_input([groups], ends), self.new_input([groups, shape[1], shape[1]])
        self.leading.append(weights)
        given = ops.index_select(x, picks, 0)
        made = ops.tanh(ops.grouped_mm(given, weights, ends))
        if (form := self.rng.randrange(4)) == 0:
            return made, [rows, shape[1]]
        if form == 1:
            product = ops.grouped_mm(ops.permute(given, [1, 0]), made, ends)
            return ops.add(product, weights), [groups, shape[1], shape[1]]
        if form == 2:
            back = torch.randint(rows, shape[:1], generator=self.generator)
            return ops.add(ops.index_select(made, self.new_input(shape[:1], back), 0), x), shape
        return ops.scatter_add(x, ops.broadcast_in_dim(picks, made.shape(), [0]), made, 0), shape

    def shard_some(self, ranks):
        rng, members = self.rng, self.rng.sample(range(ranks), ranks)
        count = rng.choice([n for n in (1, 1, 1, 2, 2, 3, 4) if ranks % n == 0])
        shape = random_mesh(rng, ranks // count).shape
        meshes = [DeviceMesh(grid) for grid in torch.tensor(members).view(count, *shape)]
        for tensor, shape in self.shapes.items():
            mesh, is_input = rng.choice(meshes), tensor.definition() is None
            is_fixed = bool(shape) and isinstance(tensor.extents[0], int)
            if is_fixed and rng.random() < (0.9 if tensor in self.leading else 0.2):
                shard(tensor, mesh, *[None] * (len(mesh.shape) - 1), 0)
            elif tensor is self.pool[0] or rng.random() < (0.6 if is_input else 0.15):
                self.shard_one(tensor, mesh, shape, is_input)
        count, is_ring = rng.randint(2, 4), rng.random() < 0.4
        for tensor in dict.fromkeys(rng.choices(list(self.shapes), k=rng.randint(0, 2))):
            loops = enumerate(tensor.get_loop_domain())
            if free := [n for n, axis in loops if axis.parallel_type is ParallelType.serial]:
                tensor.outer_split(at := rng.choice(free), count)
                if is_ring:
                    tensor.swizzle1d(at, ParallelType.mesh_x)
                tensor.axis(at).parallelize(ParallelType.stream)
