"""`repr(fd)` and repro scripts."""

import inspect
import math

import numpy
import pytest
import torch

import shardfuse
from shardfuse import DataType, DeviceMesh, FusionDefinition, ParallelType, ShardfuseError
from shardfuse.errors import DefinitionError, InputError
from shardfuse.frontend.ops.operators import Operators
from shardfuse.ir import StatementGuard
from tests.programs import random_program


def rebuilt(fd):
    scope = {"FusionDefinition": FusionDefinition, "DataType": DataType}
    exec(repr(fd), scope)
    with FusionDefinition() as again:
        scope["nvfuser_fusion"](again)
    return again


def scripted(script):
    exec(script, scope := {})
    return scope


def test_the_text_follows_nvfuser():
    with FusionDefinition() as fd:
        x = fd.from_pytorch(torch.ones(2, 4, 8))
        y = fd.from_pytorch(torch.ones(8, 4).t())
        scaled = fd.ops.mul(fd.ops.add(x, y), fd.define_scalar(3.0))
        fd.add_output(fd.ops.sum(scaled, [-1], False, DataType.Float))
        fd.add_output(fd.ops.max(fd.ops.mul(x, fd.define_scalar()), dim=-2, keepdim=True))
    rest = "dtype=DataType.Float, is_cpu=False"
    assert repr(fd) == shardfuse.translate_fusion(fd.fusion)
    assert repr(fd).split("\n    ") == [
        "def nvfuser_fusion(fd : FusionDefinition) -> None :",
        f"tv0 = fd.define_tensor(shape=[-1, -1, -1], contiguity=[True, True, True], {rest})",
        f"tv1 = fd.define_tensor(shape=[-1, -1], contiguity=[True, True], {rest}, "
        "stride_order=[0, 1])",
        "tv2 = fd.ops.add(tv0, tv1)",
        "tv3 = fd.ops.mul(tv2, 3.00000)",
        "tv4 = fd.ops.sum(tv3, dims=[2], dtype=DataType.Float)",
        "fd.add_output(tv4)",
        "c0 = fd.define_scalar(None, dtype=DataType.Double)",
        "tv5 = fd.ops.mul(tv0, c0)",
        "tv6 = fd.ops.max(tv5, dims=[1], keepdim=True)",
        "fd.add_output(tv6)",
    ]


@pytest.mark.parametrize(
    "number",
    [math.pi, 1e-5, 1e5, -0.0, math.inf, -math.inf, math.nan, 2**62 + 1, True, numpy.float32(0.1)],
)
def test_constants_keep_their_value_and_type(number):
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.mul(fd.define_tensor([2], dtype=DataType.Int), number))
        fd.add_output(fd.define_scalar(number, DataType.Float))
    assert rebuilt(fd).fusion == fd.fusion


def test_sizes_tuples_and_values_reached_by_walking():
    with FusionDefinition() as fd:
        x, (count,) = fd.define_tensor([-1, 6]), fd.define_vector(1)
        variance, mean = fd.ops.var_mean(x, (1,), keepdim=True)
        fd.add_output(fd.ops.reshape(x, (size for size in [x.size(0), 2, -1])))
        fd.add_output(fd.ops.broadcast_in_dim(mean, x.shape(), range(2)))
        fd.add_output(fd.ops.full([*fd.ops.shape(fd.ops.iota(count)), x.size(1)], 1, DataType.Int))
        fd.add_output(variance.definition().input(0))
        fd.add_output(fd.ops.iota(fd.ops.neg(x).merge(0, 1).split(0, 4).axis(0).extent()))
        fd.add_output(folded := fd.ops.set(x))
        folded.split(1, 2).reorder({0: 2}).commit_loop_to_logical()
        fd.add_output(fd.ops.neg(x), x)
    x = torch.randn(3, 6)
    torch.testing.assert_close(rebuilt(fd).execute([x.clone(), 4]), fd.execute([x, 4]))


def test_only_what_stayed_recorded_is_written():
    with FusionDefinition() as fd:
        x, dims = fd.define_tensor([2, 3]), [0]
        with pytest.raises(DefinitionError):
            fd.ops.sum(x, [5])
        with pytest.raises(DefinitionError):
            fd.add_output(1.0, x)
        with StatementGuard(fd.fusion):
            fd.add_output(fd.ops.exp(x))
        fd.fusion.add_output(shardfuse.ops.sum(x, dims))
        dims[0] = 1
    assert repr(fd).split("\n    ")[2:] == ["tv1 = fd.ops.sum(tv0, dims=[0])", "fd.add_output(tv1)"]
    assert rebuilt(fd).fusion == fd.fusion
    assert not rebuilt(FusionDefinition()).fusion.inputs()


def test_a_new_op_needs_no_code_to_be_written(monkeypatch):
    def both(self, first, *others, scale=1.0):
        return self.mul(first, scale), [self.neg(other) for other in others]

    monkeypatch.setattr(Operators, "both", both, raising=False)
    with FusionDefinition() as fd:
        x = fd.define_tensor([2])
        fd.add_output(fd.ops.both(x, x, scale=0.5)[1][0])
    assert "tv1, [tv2] = fd.ops.both(tv0, tv0, scale=0.500000)" in repr(fd)
    assert rebuilt(fd).fusion == fd.fusion


def test_ops_can_be_inspected():
    for ops in (FusionDefinition().ops, shardfuse.ops):
        assert {"add", "sum", "sdpfa_fwd"} <= set(dir(ops))
        assert all(getattr(ops, name).__name__ == name for name in dir(ops))
        assert list(inspect.signature(ops.permute).parameters) == ["arg", "dims"]
        with pytest.raises(AttributeError, match="no op 'nonsense'"):
            ops.nonsense()


def test_what_cannot_be_written_says_so():
    first = FusionDefinition()
    x, second = first.define_tensor([2]), FusionDefinition(beside=first.fusion)
    second.ops.neg(x)
    with pytest.raises(DefinitionError, match="not made by this fusion"):
        repr(second)
    second.fusion.add_input(x)
    with pytest.raises(DefinitionError, match="add_input"):
        repr(second)


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_are_rebuilt(seed):
    alone, sharded = random_program(seed).fd, random_program(seed, 4).fd
    assert rebuilt(alone).fusion == alone.fusion
    assert scripted(sharded.repro_script_for())["fd"].fusion == sharded.fusion


def test_a_script_carries_every_transform_and_keeps_text_as_text():
    mesh = DeviceMesh([[0, 1], [3, 2]], names=["a'\")\nraise SystemExit", "tp"])
    with FusionDefinition() as fd:
        x, weight = fd.define_tensor([8, 12]), fd.define_tensor([4, 12])
        x.set_device_mesh(mesh)
        product = fd.ops.linear(fd.ops.neg(x), weight)
        total = fd.ops.sum(product, [0], keepdim=True)
        fd.add_output(total)
        x.outer_split(1, 2).axis(1).parallelize(ParallelType.mesh_x)
        product.outer_split(0, 2).swizzle1d(0, ParallelType.mesh_y).outer_split(-1, 2)
        partial = product.rfactor([-1])
        for tensor, axis in ((partial, -2), (product, -1)):
            tensor.axis(axis).parallelize(ParallelType.mesh_x)
        product.inner_split(1, 2).axis(0).parallelize(ParallelType.stream)
        fd.add_output(partial)
        total.definition().input(0).set_device_mesh(DeviceMesh([0]))
        total.set_allocation_domain(total.get_logical_domain()[::-1], True)
        total.merge(1, 0)
    again = scripted(fd.repro_script_for())["fd"]
    assert again.fusion == fd.fusion
    assert again.fusion.inputs()[0].mesh.names == mesh.names
    assert [tensor.ndim for tensor in rebuilt(fd).fusion.outputs()] == [2, 3]


def test_a_script_makes_inputs_like_the_saved_ones():
    rows, table = torch.tensor([[4, 0], [1, 3]]).t(), torch.randn(5, 6).half()[:, ::2]
    many = torch.arange(2000) % 3 + 2
    with FusionDefinition() as fd:
        tensors = list(map(fd.from_pytorch, (rows, table, many)))
        fd.add_output(fd.ops.mul(fd.ops.embedding_fwd(*tensors[:2]), fd.define_scalar()))
    with pytest.raises(ShardfuseError, match="save_repro_inputs=True"):
        fd.last_repro_script()
    inputs = [rows, table, many, -math.inf]
    fd.execute(iter(inputs), save_repro_inputs=True, _disable_options=["fma"])
    assert "_disable_options=['fma']" in fd.last_repro_script()
    scope = scripted(fd.last_repro_script())
    for made, saved in zip(scope["inputs"], inputs[:3], strict=False):
        assert (made.shape, made.stride(), made.dtype) == (saved.shape, saved.stride(), saved.dtype)
    assert torch.equal(scope["inputs"][0], rows) and set(scope["inputs"][2].tolist()) == {2, 3, 4}
    assert scope["inputs"][3] == -math.inf and scope["outputs"][0].shape == (2, 2, 3)
    with pytest.raises(InputError, match="4 inputs, but 1 were given"):
        scripted(fd.repro_script_for([rows]))
