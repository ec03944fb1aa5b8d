"""Tests that every rank of a real job runs together:

    mpirun -n 2 python -m pytest --with-mpi tests/on_ranks
    torchrun --standalone --nproc-per-node 2 -m pytest tests/on_ranks

A rank that failed and went on would pair its next collective with its peers' current one. So the
first failure or skip, on any rank, ends the whole job.
"""

import os
import sys
import time

import pytest
import torch

from shardfuse.launch.job import detect_job
from shardfuse.launch.transports.distributed import gloo_backends
from shardfuse.multidevice import Communicator
from tests.nccl_rules import checked


def end_job(config, reason):
    config.pluginmanager.getplugin("capturemanager").suspend_global_capture(in_=True)
    job = detect_job()
    os.write(2, f"\nrank {job.rank} ends the run: {reason}\n".encode())
    time.sleep(0.2)  # for the launcher to forward it
    if job.launcher == "mpirun" and "mpi4py.MPI" in sys.modules:
        sys.modules["mpi4py.MPI"].COMM_WORLD.Abort(1)
    os._exit(1)


@pytest.hookimpl(trylast=True)
def pytest_configure():
    """Connects while nothing captures stderr, which is where the watchdog reports."""
    Communicator.instance()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if detect_job().size < 2:
        raise pytest.UsageError("these tests need 2 or more ranks; use mpirun or torchrun")
    if detect_job().launcher == "mpirun":
        for item in items:
            item.add_marker(pytest.mark.mpi(min_size=2))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if not report.passed:
        end_job(item.config, f"{item.nodeid} {report.outcome}\n{report.longreprtext}")
    return report


@pytest.fixture(scope="session")
def rule_checkers():
    """Puts Gloo behind NCCL's rules. The list has a checker for each transport that uses it."""
    checkers = []

    def checked_gloo(job, timeout):
        checkers.append(checked(gloo_backends(job, timeout)))
        return checkers[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardfuse.launch.communicator.gloo_backends", checked_gloo)
        yield checkers


@pytest.fixture(autouse=True)
def communicator(rule_checkers):
    """No rank passes a test until all have."""
    torch.set_num_threads(1)
    yield Communicator.instance()
    assert not any(checker.rank.unfinished for checker in rule_checkers)
    Communicator.instance().barrier()
