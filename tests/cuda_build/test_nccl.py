"""NCCL's backends are constructed. They connect only at a first collective, which needs a GPU."""

import pytest
import torch.distributed as dist

from shardfuse.launch.job import Job
from shardfuse.launch.transports.distributed import nccl_backends


@pytest.mark.parametrize("team", [(0, 1), (1, 5, 9), tuple(range(1024))], ids=len)
def test_a_teams_backend(team):
    job = Job("torchrun", 1, 1024, 1, 2)
    backend = nccl_backends(job, 77)(dist.HashStore(), team.index(1), team)
    assert isinstance(backend, dist.ProcessGroupNCCL)
    assert (backend.rank(), backend.size()) == (team.index(1), len(team))
    assert backend.options._timeout.total_seconds() == 77
    assert backend.options.global_ranks_in_group == list(team)
    backend.shutdown()
