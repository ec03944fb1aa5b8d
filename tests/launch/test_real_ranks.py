import re
import shutil

import pytest

from tests.launchers import ROOT, launch, succeeded

PYTEST = ("-m", "pytest", "-q", "-p", "no:cacheprovider")


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("launcher", "ranks", "transport"),
    [
        exhaustive("mpirun", 2, ""),
        ("mpirun", 4, ""),
        exhaustive("mpirun", 4, "gloo"),
        exhaustive("torchrun", 2, ""),
        exhaustive("torchrun", 4, ""),
    ],
)
def test_suite_on_ranks(launcher, ranks, transport):
    arguments = (*PYTEST, "--with-mpi", "tests/on_ranks")
    output = succeeded(launch(launcher, ranks, *arguments, SHARDFUSE_TRANSPORT=transport))
    counts = re.findall(r"(\d+) passed", output)
    assert len(counts) == ranks and len(set(counts)) == 1 and int(counts[0]) > 100


PLANTED = """
import pytest
from tests.collectives import collective_program, numbered
from tests.programs import run_on_rank

def test_planted(communicator):
    case = collective_program("all_reduce", 2, numbered((2, 2)))
    if communicator.rank() == 1:
        {before}
    run_on_rank(case, communicator)
    if communicator.rank() == 1:
        {after}
"""


@pytest.mark.parametrize(
    ("launcher", "before", "after", "flags", "report"),
    [
        ("mpirun", "assert 1 == 2", "pass", ["--with-mpi"], "rank 1 ends the run"),
        exhaustive("mpirun", "pass", "assert 1 == 2", ["--with-mpi"], "rank 1 ends the run"),
        ("mpirun", "pytest.skip()", "pass", ["--with-mpi"], "test_planted skipped"),
        exhaustive("mpirun", "pass", "pass", [], "test_planted skipped"),
        exhaustive("torchrun", "assert 1 == 2", "pass", [], "rank 1 ends the run"),
    ],
)
def test_a_failure_or_skip_on_one_rank_ends_the_run(
    tmp_path, launcher, before, after, flags, report
):
    shutil.copy(ROOT / "tests/on_ranks/conftest.py", tmp_path)
    (tmp_path / "test_planted.py").write_text(PLANTED.format(before=before, after=after))
    job = launch(launcher, 2, *PYTEST, *flags, tmp_path, timeout=100)
    assert job.returncode != 0
    assert report in job.stderr
    assert "passed" not in job.stdout


@pytest.mark.parametrize("launcher", [exhaustive("mpirun"), "torchrun"])
def test_dumps_of_ranks_never_interleave(launcher):
    names = "fusion_ir,segmented_fusion,host_ir,communication,cuda_kernel,cpu_kernel"
    output = succeeded(launch(launcher, 3, "-m", "shardfuse", "demo", NVFUSER_DUMP=names))
    pieces = re.split(r"^===== (\w+) \(rank (\d)\) =====\n", output, flags=re.M)[1:]
    blocks = {}
    for name, rank, text in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True):
        blocks.setdefault(name, {}).setdefault(rank, []).append(text)
    assert set(blocks) == set(names.split(","))
    for name in ("cpu_kernel", "cuda_kernel"):  # long enough to fill a pipe, and alike on all ranks
        assert blocks[name]["0"] == blocks[name]["1"] == blocks[name]["2"]
    for rank in "012":
        assert blocks["host_ir"][rank][0].endswith("} // %HostIrContainer\n\n")
        assert len(blocks["communication"][rank]) == len(blocks["communication"]["0"])
