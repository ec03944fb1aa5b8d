import gc
import logging
import os
import tempfile

import pytest
import torch

# tests/launch/test_real_ranks.py starts the first under each launcher, and `make test-cuda-build`
# the second.
collect_ignore = ["on_ranks", "cuda_build"]


def pytest_addoption(parser):
    described = "the seeds of tests/multidevice/test_random_programs.py"
    parser.addoption("--draws", nargs=2, type=int, metavar=("START", "STOP"), help=described)


def pytest_configure(config):
    """Kernels are compiled afresh in each run, unless SHARDFUSE_CACHE_DIR is set."""
    if "SHARDFUSE_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="shardfuse-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["SHARDFUSE_CACHE_DIR"] = folder.name
    os.environ.setdefault("SHARDFUSE_TIMEOUT", "120")
    os.environ["NVFUSER_ENABLE"] = f"verify,{os.environ.get('NVFUSER_ENABLE', '')}"
    torch.manual_seed(0)
    # pytest would give this logger a handler, and torch then records a stack for every guard.
    logging.getLogger("torch.__trace").propagate = True


def pytest_collection_finish():
    """Spares every later collection of garbage a walk over all that was imported."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """No test here needs a GPU or anything optional, so a skip is a hole in the run."""
    report = yield
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"skipped: {report.longrepr}"
    return report
