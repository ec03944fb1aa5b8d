import pytest

from tests.launchers import launch, succeeded

FINALIZES = """
import time
import torch
from mpi4py import MPI
import shardfuse as sf

x = sf.shard(torch.ones(4), sf.DeviceMesh([0, 1], ["x"]), sf.P("x")).full()
MPI.Finalize()
time.sleep(0.3)
print(f"sum={x.sum()}")
"""


@pytest.mark.exhaustive
def test_it_stops_when_the_user_ends_mpi():
    assert succeeded(launch("mpirun", 2, "-c", FINALIZES)).count("sum=4.0") == 2
