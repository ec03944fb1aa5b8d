"""Ranks that differ are made equal, or all raise and can go on."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardfuse as sf
from shardfuse import P, ShardfuseError
from shardfuse.multidevice import Communicator
from shardfuse.multidevice.execution import agreement, replicas
from tests.frontend.pytorch.ranks import drawn, on_ranks

MESH = sf.DeviceMesh([0, 1], ["x"])
(WHOLE,) = drawn([4])


def rank():
    return Communicator.instance().rank()


def sharded():
    return sf.shard(WHOLE, MESH, P("x"))


def refused(pattern):
    return pytest.raises(ShardfuseError, match=pattern)


@pytest.mark.parametrize("warm_calls", [0, 5])
@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ((2.0, 3.0), r"rank 0 it runs mul\(input 0, 2.0\).*rank 1 it runs mul\(input 0, 3.0\)"),
        ((-1, -2), r"mul\(input 0, -1.*test_agreement.py.*mul\(input 0, -2"),
        ((WHOLE, WHOLE.flip(0)), "input 1, first read at .*differs between rank 0 and rank 1"),
        ((torch.tensor(2), torch.tensor(3)), "input 1.*differs"),
    ],
)
@on_ranks(2)
def test_an_argument_differs(values, cause, warm_calls):
    scaled, x = sf.compile(lambda x, scale: x * scale), sharded()
    for _ in range(warm_calls):
        scaled(x, values[0])
    with refused(cause):
        scaled(x, values[rank()])
    for value in values * 2:
        assert torch.equal(scaled(x, value).full(), WHOLE * value)


@on_ranks(2)
def test_closures_branches_and_arguments_of_torchs_ops_differ():
    x, own = sharded(), WHOLE + rank()
    image = sf.shard(WHOLE.expand(2, 1, 4, 4), MESH, P("x"))
    with refused("differs between"):
        sf.compile(lambda x: x * own)(x)
    with refused("runs sin.*runs cos"):
        sf.compile(lambda x: x.cos() if rank() else x.sin())(x)
    with refused("avg_pool2d"):
        sf.compile(lambda x: F.avg_pool2d(x, 2, divisor_override=1 + rank()))(image)
    with refused("collectives and layouts"):
        sf.shard(torch.ones(2, 2), MESH, P()).reshard([P("x"), P(None, "x")][rank()])


@on_ranks(2)
def test_an_eager_op_and_a_backward_are_given_tensors_that_differ():
    x = sharded().requires_grad_()
    with refused("differs between"):
        x * (WHOLE + rank())
    with refused("differs between"):
        (x.full().sum() * (1 + rank())).backward()


@on_ranks(2)
def test_rounding_nans_and_strides_are_no_difference():
    scaled, x = sf.compile(lambda x, scale: x * scale), sharded()
    own = torch.tensor([1e6, 1e-12 * rank(), [math.nan, -math.nan][rank()], -math.inf]).double()
    own[0] *= 1 + 1e-15 * rank()
    scaled(x, own.repeat_interleave(2)[::2] if rank() else own)
    for number in (2.0, float("nan")):
        scaled(x, number)
    for place, value in enumerate([1e6 + 1, math.nan, 0, math.inf]):
        other = own.clone()
        other[place] = value
        with refused("differs between"):
            scaled(x, other if rank() else own)


@on_ranks(2)
def test_memory_that_is_only_filled_may_differ():
    sf.compile(lambda x, out: out.copy_(x))(sharded(), out := WHOLE + rank())
    assert torch.equal(out, WHOLE)


def test_a_sample_sees_every_column_whatever_the_strides():
    columns = torch.arange(64).expand(4096, 64)
    sample = replicas._sample(columns, 4096)
    assert len(sample) <= 4096 and len(sample.unique()) == 64
    assert torch.equal(sample, replicas._sample(columns.contiguous(), 4096))


@on_ranks(2)
def test_many_tensors_are_all_compared_in_the_documented_calls():
    total, x, found = sf.compile(lambda x, *terms: sum(terms, x)), sharded(), []
    terms = [WHOLE.clone() for _ in range(replicas.TENSORS_IN_EVERY_CALL)]
    for count in range(1, 10):
        try:
            total(x, *terms, WHOLE + rank())
        except ShardfuseError:
            found.append(count)
            total(x, *terms, WHOLE)
    assert found == [1, 2, 4, 8]


@on_ranks(4)
def test_only_ranks_that_hold_the_same_part_are_compared():
    grid, stage = sf.DeviceMesh([[0, 1], [2, 3]], ["y", "x"]), sf.DeviceMesh([1, 2], ["x"])

    def negated(local, mesh, shape):
        with sf.FusionDefinition() as fd:
            fd.add_output(fd.ops.neg(x := fd.define_tensor(shape)))
            x.set_device_mesh(mesh)
            if mesh is grid:
                x.axis(0).parallelize(sf.ParallelType.mesh_x)
        return fd.execute([torch.tensor([float(local)])])

    negated(rank() % 2, grid, [2])
    negated([7, 1, 1, 8][rank()], stage, [1])
    with refused("differs between rank 1 and rank 3"):
        negated([0, 1, 0, 2][rank()], grid, [2])
    with refused("differs between rank 1 and rank 2"):
        negated(rank(), stage, [1])


@on_ranks(2)
def test_warm_calls_that_are_out_of_step():
    x, job = sharded(), Communicator.instance()
    longer = sf.shard(WHOLE.repeat(2), MESH, P("x"))
    sines, cosines = sf.compile(lambda x: x.sin().sum()), sf.compile(lambda x: x.cos().sum())
    for _ in range(3):
        sines(longer), cosines(x)
    for _ in range(3):
        sines(x)
    with refused("runs sin.*runs cos"):
        [sines, cosines][rank()](x)
    with refused(r"global shape \[4\].*global shape \[8\]"):
        sines([x, longer][rank()])
    with refused("out of step.*at a barrier"):
        job.barrier() if rank() else sines(x)
    remade = sf.compile(lambda x: x.sin().sum()) if rank() else sines
    torch.testing.assert_close(remade(x).full(), WHOLE.sin().sum())


@on_ranks(2)
def test_what_happens_between_calls_is_compared_at_the_next():
    job, negated, tensors = Communicator.instance(), sf.compile(torch.neg), [sharded(), sharded()]
    for x in tensors:
        agreement.agree_on_tensor(job, "the whole", WHOLE, MESH.ranks, "")
        agreement.number_shard(job, x.local)
    with refused("the whole is replicated, but differs"):
        agreement.agree_on_tensor(job, "the whole", WHOLE + rank(), MESH.ranks, "")
    with refused("shards of different tensors as input 0"):
        negated(tensors[rank()])
    agreement.note_op(job, "mul", [rank()])
    with refused("different ops or numbers"):
        negated(tensors[0])
    for number in (rank(), 1 - rank()):
        agreement.note_op(job, "mul", [number])
    negated(tensors[0])


def own_model(seed):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4, bias=False))
    model[2].weight = model[0].weight
    generator = torch.Generator().manual_seed(seed)
    for tensor in model.state_dict().values():
        tensor.copy_(torch.randint(100, tensor.shape, generator=generator))
    return model


@on_ranks(3)
def test_parallelize_takes_the_first_ranks_state():
    model, stage = own_model(rank()), sf.DeviceMesh([1, 2], ["x"])
    model[0].bias.requires_grad_(False)
    parallel = sf.parallelize(model, MESH, {"0.weight": P("x"), "1.bias": (P("x"), stage)})
    assert parallel[0].weight is parallel[2].weight and not parallel[0].bias.requires_grad
    exactly = {"rtol": 0, "atol": 0}
    torch.testing.assert_close(sf.full_state_dict(parallel), own_model(0).state_dict(), **exactly)
    torch.testing.assert_close(model.state_dict(), own_model(rank()).state_dict(), **exactly)


@on_ranks(2)
def test_parallelize_refuses_other_shapes_and_sends_no_meta_tensor():
    with refused(r"weight is .*\[1, 2\].*weight is .*\[2, 2\]"):
        sf.parallelize(nn.Linear(2, 1 + rank()), MESH, {})
    if rank():
        sf.parallelize(nn.Linear(2, 2, device="meta"), MESH, {})
