import pytest
import torch

from shardfuse import DataType, FusionDefinition
from shardfuse.errors import DefinitionError, InputError, ShardingError
from shardfuse.ir import StatementGuard
from shardfuse.runtime.reference.evaluate import evaluate_reference


def test_interleaved_fusions_each_roll_back_their_own():
    first = FusionDefinition()
    second = FusionDefinition(beside=first.fusion)
    x = first.define_tensor([-1])
    shared = first.ops.neg(x)

    def state():
        return first.fusion.statements(), second.fusion.statements()

    start = state()
    with StatementGuard(first.fusion):
        early = first.ops.exp(shared)
        with StatementGuard(second.fusion):
            theirs = second.ops.tanh(shared)
            middle = state()
            with StatementGuard(first.fusion):
                inner = first.ops.add(early, first.define_tensor([-1]))
                first.add_output(inner)
                survivor = second.ops.abs(shared)
            assert state() == (middle[0], [*middle[1][:1], survivor, *second.fusion.recorded])
            assert inner.definition() is None and early.uses() == []
            assert first.fusion.inputs() == [x] and first.fusion.outputs() == []
            assert not first.fusion.requirements
            late = first.ops.sqrt(shared)
            assert [use.output(0) for use in shared.uses()] == [early, theirs, survivor, late]
            assert len({value.name for value in (early, theirs, inner, survivor, late)}) == 5
        assert [use.output(0) for use in shared.uses()] == [early, late]
        assert second.fusion.statements() == []
    assert state() == start and shared.uses() == [] and len(x.uses()) == 1


def test_a_constant_first_made_inside_is_forgotten_and_an_older_one_stays():
    fusion = FusionDefinition().fusion
    zero = fusion.constant(DataType.Int, 0)
    with StatementGuard(fusion):
        one = fusion.constant(DataType.Int, 1)
        assert fusion.constant(DataType.Int, 1) is one and fusion.constant(DataType.Int, 0) is zero
    assert fusion.statements() == [zero]
    assert fusion.constant(DataType.Int, 0) is zero and fusion.constant(DataType.Int, 1) is not one


def test_an_op_that_raises_leaves_nothing_behind():
    fd = FusionDefinition()
    x, wide = fd.define_tensor([-1, 3]), fd.define_tensor([5], dtype=DataType.Half)
    before = fd.fusion.statements()
    for attempt in (lambda: fd.ops.add(x, wide), lambda: fd.ops.expand(x, [2, 7, 4])):
        with pytest.raises(DefinitionError):
            attempt()
    assert fd.fusion.statements() == before and not fd.fusion.requirements


N1, N2, H, W, C = 2, 3, 4, 5, 6


def set_with_logical_domain(channels_first, dynamic=False):
    """The root is [N1, N2, H*W*C], and memory stays in the order [N1*N2, H, W, C]."""
    with FusionDefinition() as fd:
        y = fd.ops.set(fd.define_tensor([-1] * 3 if dynamic else [N1, N2, H * W * C]))
        y.merge(0, 1).split(1, C).split(1, W)
        in_memory = y.get_loop_domain()
        if channels_first:
            y.reorder({-1: 1})
        y.commit_loop_to_logical()
        y.set_allocation_domain(in_memory, True)
        fd.add_output(y)
        fd.add_output(fd.ops.neg(y))
    return fd, y


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("channels_first", [False, True])
def test_a_set_with_a_transformed_logical_domain(channels_first, dynamic):
    fd, y = set_with_logical_domain(channels_first, dynamic)
    assert y.has_root() and (len(y.get_root_domain()), y.ndim) == (3, 4)
    dense = torch.randn(N1, N2, H * W * C)
    for x, is_view in ((dense, True), (dense.transpose(0, 1).contiguous().transpose(0, 1), False)):
        expected = x.reshape(N1 * N2, H, W, C)
        expected = expected.permute(0, 3, 1, 2) if channels_first else expected
        evaluated = evaluate_reference(fd.fusion, [x])
        for result, negated in (evaluated, fd.execute([x])):
            assert torch.equal(result, expected) and torch.equal(negated, -expected)
            assert result.stride() == expected.stride()
        assert (evaluated[0].data_ptr() == x.data_ptr()) == is_view


def test_a_permutation_and_a_merge_of_axes_that_are_apart():
    x = torch.randn(2, 3, 4)
    with FusionDefinition() as fd:
        for transform in (lambda y: y.reorder({0: 2}), lambda y: y.merge(2, 0)):
            y = transform(fd.ops.set(fd.from_pytorch(x)))
            y.commit_loop_to_logical()
            fd.add_output(y)
    expected = [x.permute(1, 2, 0), x.permute(2, 0, 1).reshape(8, 3)]
    for results in (fd.execute([x, x]), evaluate_reference(fd.fusion, [x, x])):
        torch.testing.assert_close(results, expected)
    assert "set" not in {op for kernel in fd.explain([x, x]).kernels for op in kernel.ops}


def test_what_cannot_be_committed():
    fd, y = set_with_logical_domain(False, dynamic=True)
    with pytest.raises(InputError, match="a split axis of T1 and its two pieces"):
        fd.execute([torch.ones(1, 1, 7)])
    with pytest.raises(ShardingError, match="before its first use"):
        y.commit_loop_to_logical()
    with pytest.raises(ShardingError, match="not an order of its axes"):
        y.set_allocation_domain(y.get_loop_domain()[1:], True)
