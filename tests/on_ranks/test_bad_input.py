"""Every rank raises, and the job goes on working afterwards."""

import pytest
import torch
import torch.distributed as dist

from shardfuse import DeviceMesh, FusionDefinition, ShardfuseError
from shardfuse.launch.job import detect_job
from shardfuse.launch.transport import Collective, Kind
from shardfuse.launch.transports.distributed import DistributedTransport, gloo_backends
from tests.programs import shard


def total(communicator, shape, axis=0):
    with FusionDefinition() as fd:
        x = fd.define_tensor(shape)
        fd.add_output(fd.ops.sum(x))
        shard(x, DeviceMesh(range(communicator.size())), axis)
    return fd


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (torch.ones(2, 3, dtype=torch.float64), r"T0.*Float.*float64.*\.to\(torch.float32\)"),
        (torch.ones(6), r"T0.*2 dimensions, but got 1"),
        (torch.ones(2, 4), r"T0.*must pass its shard of shape \[2, 3\].*shard_tensor"),
        (torch.ones(1, 3), r"ranks disagree.*T0.*rank 1.*sharded evenly"),
    ],
)
@pytest.mark.parametrize("has_a_plan", [False, True])
def test_one_rank_passes_a_bad_tensor(communicator, bad, message, has_a_plan):
    fd, good = total(communicator, [-1, 3]), torch.ones(2, 3)
    if has_a_plan:
        fd.execute([torch.ones(5, 3)])
    with pytest.raises(ShardfuseError, match=message):
        fd.execute([bad if communicator.rank() == 1 else good])
    assert fd.execute([good])[0].item() == 6 * communicator.size()


def test_ranks_define_different_fusions(communicator):
    size = communicator.size()
    with FusionDefinition() as fd:
        x = fd.define_tensor([size])
        fd.add_output((fd.ops.max if communicator.rank() == 1 else fd.ops.sum)(x))
        shard(x, DeviceMesh(range(size)), 0)
    with pytest.raises(ShardfuseError, match=r"on rank 0 it runs sum.*on rank 1 it runs max"):
        fd.execute([torch.ones(1)])


def test_mesh_names_a_missing_rank(communicator):
    size = communicator.size()
    with FusionDefinition() as fd:
        x = fd.define_tensor([4])
        fd.add_output(fd.ops.neg(x))
        x.set_device_mesh(DeviceMesh([0, size]))
    with pytest.raises(ShardfuseError, match=f"T0.*names rank {size}.*at least {size + 1}"):
        fd.execute([torch.ones(4)])


def test_one_rank_explains_alone(communicator):
    fd = total(communicator, [-1, 3])
    if communicator.rank() == 0:
        assert len(fd.explain([torch.ones(5, 3)]).collectives) == 1
    assert fd.execute([torch.ones(2, 3)])[0].item() == 6 * communicator.size()


def test_the_user_makes_a_default_group(communicator, tmp_path_factory):
    fd = total(communicator, [-1])
    assert fd.execute([torch.ones(1)])[0].item() == communicator.size()
    if detect_job().launcher == "torchrun":
        dist.init_process_group("gloo")
    else:
        path = communicator.control.exchange(str(tmp_path_factory.mktemp("store") / "file"), "")[0]
        rank, size = communicator.rank(), communicator.size()
        dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=size)
    ones = torch.ones(1)
    dist.all_reduce(ones)
    assert fd.execute([ones])[0].item() == communicator.size() ** 2
    dist.destroy_process_group()


def test_a_team_borrows_the_users_group_while_it_lasts(communicator):
    """A fresh transport, as the job's own has made its teams long before."""
    everyone, size = tuple(range(communicator.size())), communicator.size()
    made, store = [], dist.PrefixStore("borrowing", communicator._store)

    def make(*arguments):
        made.append(gloo_backends(detect_job(), 120)(*arguments))
        return made[-1]

    transport = DistributedTransport(
        "gloo", communicator.rank(), store, make, communicator._user_groups
    )

    def count(team):
        ones = torch.ones(1)
        transport.post(Collective(Kind.all_reduce, team, reduction="sum"), ones[:0], ones)()
        return ones.item()

    assert communicator.process_group() is communicator.process_group() is dist.group.WORLD
    assert count(everyone) == size and not made
    pair = dist.new_group([0, 1])
    if size > 2 and communicator.rank() < 2:
        if communicator.rank() == 0:  # alone, so that neither may use it
            communicator.adopt(pair)
        assert count((0, 1)) == 2 and made.pop()
    communicator.barrier()
    dist.destroy_process_group()
    assert count(everyone) == size and made
    communicator.barrier()
    transport.close()


def test_one_rank_has_an_index_out_of_range(communicator):
    size, table = communicator.size(), torch.ones(3)
    with FusionDefinition() as fd:
        indices = fd.from_pytorch(torch.zeros(size, dtype=torch.long))
        fd.add_output(fd.ops.sum(fd.ops.index_select(fd.from_pytorch(table), indices, 0)))
        shard(indices, DeviceMesh(range(size)), 0)
    with pytest.raises(IndexError, match="out of range"):
        fd.execute([torch.tensor([3 if communicator.rank() == 1 else 0]), table])
    assert fd.execute([torch.tensor([2]), table])[0].item() == size
