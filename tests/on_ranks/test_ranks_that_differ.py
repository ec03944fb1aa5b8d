"""What needs real ranks: generators of their own, and the real ways of adding up a tally."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardfuse as sf
from shardfuse import P, ShardfuseError
from shardfuse.launch.control.tally import collective_tally


@pytest.fixture
def mesh(communicator):
    with torch.random.fork_rng(devices=[]):
        yield sf.DeviceMesh(range(communicator.size()), ["x"])


@pytest.fixture(params=["one host", "several hosts"])
def job(request, communicator, monkeypatch):
    if request.param == "several hosts":
        transport = communicator.transport(torch.device("cpu"), is_private=True)
        tally = collective_tally(communicator._job, transport, communicator.recorder)
        monkeypatch.setattr(communicator.control, "tally", tally)
    return communicator


def test_warm_calls_that_differ_raise_and_the_job_goes_on(job, mesh):
    def total(op):
        with sf.FusionDefinition() as fd:
            x, scale = fd.define_tensor([job.size()]), fd.define_tensor([])
            fd.add_output(fd.ops.sum(getattr(fd.ops, op)(x, scale)))
            x.set_device_mesh(mesh)
            x.axis(0).parallelize(sf.ParallelType.mesh_x)
        return lambda scale: fd.execute([torch.ones(1), torch.tensor(scale)])[0].item()

    times, plus = total("mul"), total("add")
    faults = {
        "runs mul.*runs add": lambda: plus(2.0),
        "differs between rank 0 and rank 1": lambda: times(3.0),
        "but got torch.int64": lambda: times(2),
        "out of step": job.barrier,
    }
    for cause, fault in faults.items():
        for _ in range(3):
            assert (times(2.0), plus(2.0)) == (2 * job.size(), 3 * job.size())
        for _ in range(2):
            with pytest.raises(ShardfuseError, match=cause):
                fault() if job.rank() == 1 else times(2.0)


def test_ranks_with_their_own_seeds_share_weights_and_draws(communicator, mesh):
    def run():
        torch.manual_seed(100 + communicator.rank())
        model = sf.parallelize(nn.Sequential(nn.Linear(8, 8), nn.Dropout()), mesh, {})
        ones = sf.shard(torch.ones(16), mesh, P())
        with torch.no_grad():
            eager = F.dropout(ones), torch.randn_like(ones), ones.clone().uniform_()
            made = [model(torch.ones(8)), model(torch.ones(8)), *(x.local for x in eager)]
        return [x.tolist() for x in made]

    first = run()
    assert first == run() and first[0] != first[1]
    assert len(set(communicator.control.exchange(str(first), "comparing draws"))) == 1
