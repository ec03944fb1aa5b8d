import pytest
import torch

from shardfuse import DataType, DeviceMesh, FusionDefinition, ParallelType
from shardfuse.errors import DefinitionError, InputError, OptionError
from shardfuse.multidevice import shard_tensor


def added(*shapes):
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.add(*map(fd.define_tensor, shapes)))
    return fd


def test_one_definition_serves_any_sizes_and_strides():
    fd = added([-1, -1], [-1])
    base = torch.randn(12, 10)
    views = [base, base.t(), base[1::2, 3:], base[:1].expand(4, 10), base[:0], base[:, :1], base]
    for x in views:
        bias = torch.randn(2 * x.shape[1])[::2]
        torch.testing.assert_close(fd.execute([x, bias])[0], x + bias)


def test_scalar_inputs_as_values_and_as_sizes():
    with FusionDefinition() as fd:
        x, scale, shape = fd.define_tensor([-1]), fd.define_scalar(), fd.define_vector(2)
        fd.add_output(fd.ops.mul(fd.ops.reshape(x, shape), fd.ops.add(scale, shape[0])))
        fd.add_output(fd.ops.mul(x.size(0), 2))
    x = torch.arange(6.0)
    for scale, shape in ((0.5, [2, 3]), (4, [2, 3]), (0.5, [6, 1])):
        scaled, count = fd.execute([x, scale, shape])
        assert torch.equal(scaled, x.reshape(shape) * (scale + shape[0])) and count.item() == 12
    with pytest.raises(InputError, match=r"reshape at .*test_definition.py.*6 and 8"):
        fd.execute([x, 1.0, [2, 4]])


def test_a_clamped_slice_is_planned_again_when_its_guard_fails():
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.neg(fd.ops.slice(fd.define_tensor([-1]), [2], [5])))
    for length in (9, 4, 1, 6):
        x = torch.arange(float(length))
        assert torch.equal(fd.execute([x])[0], -x[2:5])


def test_both_forms_of_define_tensor():
    fd = FusionDefinition()
    for tensor, expected in [
        (fd.define_tensor([-1, 1, 4], [True, None, True], stride_order=[2, 1, 0]), "[i0, 1, 4]"),
        (fd.define_tensor(sizes=[3, 1, 4], strides=[4, 4, 1]), "[i1, 1, i2]"),
        (fd.define_tensor([3, 1, 4], [4, 4, 1], DataType.Half, True), "[3, 1, 4]"),
        (fd.from_pytorch(torch.ones(3, 2), static_sizes=True), "[3, 2]"),
    ]:
        assert str(tensor.shape()) == expected


def test_a_set_of_an_input_is_a_copy_and_an_input_may_be_an_output():
    with FusionDefinition() as fd:
        x = fd.define_tensor([3])
        fd.add_output(fd.ops.set(x))
        fd.add_output(x)
    given = torch.ones(3)
    copy, same = fd.execute([given])
    given += 1
    assert (copy.tolist(), same.tolist()) == ([1, 1, 1], [2, 2, 2])


def test_autograd_and_autocast_do_not_reach_in():
    with FusionDefinition() as fd:
        x = fd.define_tensor([8, 8])
        fd.add_output(fd.ops.neg(fd.ops.matmul(x, x)))
    given = torch.randn(8, 8, requires_grad=True)
    with torch.autocast("cpu"):
        (result,) = fd.execute([given])
    assert not result.requires_grad
    torch.testing.assert_close(result, -(given @ given).detach())


def test_edits_after_a_run_take_effect():
    with FusionDefinition() as fd:
        x = fd.define_tensor([4])
        fd.add_output(y := fd.ops.neg(x))
    assert len(fd.execute([torch.ones(4)])) == 1 and fd.fec.get_output_shardings() == []
    fd.add_output(fd.ops.exp(y))
    x.set_device_mesh(mesh := DeviceMesh([0]))
    x.outer_split(0, 1).axis(0).parallelize(ParallelType.mesh_x)
    assert len(fd.execute([shard_tensor(torch.ones(4), x)])) == 2
    assert [sharding.mesh for sharding in fd.fec.get_output_shardings()] == [mesh, mesh]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([torch.ones(2, 3)], "2 inputs, but 1 were given"),
        ([torch.ones(2, 3), 1.0], r"input 1 \(T1\) is a tensor, but got float"),
        ([torch.ones(2, 3), torch.ones(2, 3).half()], r"T1.*torch.float16.*\.to\(torch.float32\)"),
        ([torch.ones(3), torch.ones(2, 3)], r"T0.*2 dimensions, but got 1"),
        ([torch.ones(2, 4), torch.ones(2, 3)], r"T0.*shape \[2, 3\], but has \[2, 4\]"),
        ([torch.ones(2, 3), torch.ones(1, 3)], r"add\(T0, T1\) at .*only a declared 1.*2 and 1"),
        ([torch.ones(2, 3), torch.ones(2, 3).to_sparse()], "T1.*dense tensor"),
        ([torch.ones(2, 3), torch.ones(2, 3, device="meta")], "T1.*on meta; move all inputs"),
        ([torch.ones(2, 3, device="meta")] * 2, "meta, which cannot run kernels"),
    ],
)
def test_bad_input_after_a_good_call(inputs, message):
    fd = added([-1, 3], [-1, 3])
    fd.execute([torch.ones(2, 3)] * 2)
    with pytest.raises(InputError, match=message):
        fd.execute(inputs)


@pytest.mark.parametrize("index", [-1, 4])
@pytest.mark.parametrize("rows", [4, 1, 0])
def test_an_index_out_of_range(index, rows):
    with FusionDefinition() as fd:
        indices = fd.define_tensor([2], dtype=DataType.Int)
        fd.add_output(fd.ops.embedding_fwd(indices, fd.define_tensor([rows, 3])))
    with pytest.raises(InputError, match=r"index_select at .*test_definition.py.*out of range"):
        fd.execute([torch.tensor([0, index]), torch.ones(rows, 3)])


@pytest.mark.parametrize(
    "use",
    [
        lambda ops, x, i: ops.scatter_add(x, i, x, 0),
        lambda ops, x, i: ops.gather(x, i, 0),
        lambda ops, x, i: ops.one_hot(i, 2),
        lambda ops, x, i: ops.csr_gather(ops.iota(3), i, ops.broadcast_in_dim(x, [2, 2], [0])),
    ],
)
def test_other_indices_out_of_range(use):
    inputs = [torch.ones(2), torch.tensor([2, 0])]
    with FusionDefinition() as fd:
        fd.add_output(use(fd.ops, *map(fd.from_pytorch, inputs)))
    with pytest.raises(InputError, match="out of range"):
        fd.execute(inputs)


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda fd, x: fd.ops.add(x, fd.define_tensor([5])), "must be equal, but are 3 and 5"),
        (lambda fd, x: fd.ops.reshape(x, [4, -1]), "numbers of elements"),
        (lambda fd, x: fd.ops.permute(x, [0, 0]), "repeats an axis"),
        (lambda fd, x: fd.ops.sum(x, [2]), "no axis 2"),
        (lambda fd, x: fd.ops.sum(x, []), "dims is empty"),
        (lambda fd, x: fd.ops.slice(x, [1, 0], [0, 3]), "must be at least 1"),
        (lambda fd, x: fd.ops.matmul(x, x), "contracted axes"),
        (lambda fd, x: fd.ops.where(x, x, x), "must be Bool"),
        (lambda fd, x: fd.ops.cast(x, DataType.Float4_e2m1fn), "not supported"),
        (lambda fd, x: fd.ops.sdpfa_fwd(x, x, x, dropout_p=1.1), "a chance from 0 to 1"),
        (lambda fd, x: FusionDefinition().ops.neg(x), "another FusionDefinition"),
        (lambda fd, x: fd.define_tensor([-2]), "below -1"),
    ],
)
def test_bad_definition(define, message):
    with FusionDefinition() as fd:
        x = fd.define_tensor([2, 3])
        with pytest.raises(DefinitionError, match=f"test_definition.py:.*{message}"):
            define(fd, x)
        assert not fd.fusion.recorded and not x.uses()


def test_execute_checks_its_options_and_outputs():
    with pytest.raises(NotImplementedError, match="add_output"):
        FusionDefinition().execute([])
    fd, inputs = added([1], [1]), [torch.ones(1)] * 2
    assert fd.execute(inputs, _enable_options=["host_ir_lowering"])[0].item() == 2
    with pytest.raises(OptionError, match="_disable_options"):
        fd.execute(inputs, _disable_options=["nonsense"])


def test_an_update_in_place():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        fd.add_output(doubled := fd.ops.mul(x, 2), x)
        with pytest.raises(DefinitionError, match="already updated"):
            fd.add_output(doubled, x)
        with pytest.raises(DefinitionError, match="not an input"):
            fd.add_output(x, doubled)
    base = torch.ones(3, 4)
    assert fd.execute([base[:, ::2].t()]) == []
    assert base.tolist() == [[2, 1, 2, 1]] * 3 and base._version > 0
    with pytest.raises(InputError, match=r"T0.*updated in place, but is expanded"):
        fd.execute([torch.ones(1).expand(2, 2)])
