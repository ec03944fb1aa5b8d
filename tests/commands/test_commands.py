import re

import pytest

from shardfuse import Cluster
from shardfuse.__main__ import main
from shardfuse.commands import doctor
from tests.launchers import ROOT, finish, launch, start, succeeded

SHARDFUSE = ("-m", "shardfuse")

SCRIPT = """
import sys
import ir
import torch
from shardfuse.multidevice import Communicator

job = Communicator.instance()
sys.stdout.write(f"{job.rank()}/{job.size()} {ir.OWNER} {sys.argv[1:]}\\n")
sys.stdout.flush()
job.barrier()
sys.exit(7 * job.rank())
"""


@pytest.mark.parametrize(
    "launcher", [pytest.param([], marks=pytest.mark.exhaustive), ["--launcher", "torchrun"]]
)
def test_run_passes_arguments_and_the_exit_code(tmp_path, launcher):
    """The user's files have the names of two of our layers."""
    (tmp_path / "launch.py").write_text(SCRIPT)
    (tmp_path / "ir.py").write_text("OWNER = 'user'")
    command = (*SHARDFUSE, "run", "-n", 2, *launcher, "launch.py", "-n", "a b")
    job = launch("python", 1, *command, cwd=tmp_path, PYTHONPATH=ROOT)
    assert re.findall(r"(\d)/2 user \['-n', 'a b'\]", job.stdout) in (["0", "1"], ["1", "0"])
    assert job.returncode == 7


@pytest.mark.exhaustive
def test_ranks_meet_by_slurms_variables(tmp_path):
    step = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_TASKS_PER_NODE": 2, "SLURM_JOB_ID": id(tmp_path)}
    ranks = [
        start("python", 1, *SHARDFUSE, "demo", **step, SLURM_PROCID=rank, SLURM_LOCALID=rank)
        for rank in range(2)
    ]
    assert "on 2 cpu rank(s)" in "".join(succeeded(finish(rank)) for rank in ranks)


RESTARTING = """
import os, torch
from tests.collectives import collective_program
fd = collective_program("all_reduce", 2, torch.ones(2, 1)).fd
fd.execute([torch.ones(1, 1)])
assert (os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["RANK"]) != ("0", "1")
print("total", fd.execute([torch.ones(1, 1)])[0].item())
"""


@pytest.mark.exhaustive
def test_torchrun_restarts_a_failed_job(tmp_path):
    (script := tmp_path / "script.py").write_text(RESTARTING)
    job = launch("torchrun", 2, "--max-restarts", 1, script, PYTHONPATH=ROOT)
    assert "rank 1 failed" in job.stderr and succeeded(job).count("2.0") == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run -n 0 x.py", "give 1 to 65,536 ranks"),
        ("run -n 2", "name a program"),
        ("run -n 2 no/such.py", "no file 'no/such.py'"),
        ("explain -n 2 --rank 2 -m x", "from 0 to 1"),
        ("explain -n 2 --html no/such/plan.html -m x", "no folder 'no/such'"),
    ],
)
def test_a_bad_command(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert message in capsys.readouterr().err


EXPLAINED = """
import torch
import shardfuse as sf

job = sf.multidevice.Communicator.instance()
mesh = sf.DeviceMesh(torch.arange(job.size()).reshape(-1, 8), names=["dp", "tp"])
with sf.FusionDefinition() as fd:
    x = fd.define_tensor([2**24, 2**24])
    fd.add_output(fd.ops.sum(fd.ops.exp(x), [1]))
    x.set_device_mesh(mesh)
    x.outer_split(1, 8).axis(1).parallelize(sf.ParallelType.mesh_x)
petabyte = torch.randn(2**24, 2**24, device="cpu").to(job.device())
for _ in range(2):
    (y,) = fd.execute([sf.multidevice.shard_tensor(petabyte, x)])
print(y.shape)
print(y.cpu()[0].item())
"""


def test_explain_plans_a_rank_of_a_large_job_with_no_data(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr("sys.argv", [])
    monkeypatch.syspath_prepend(tmp_path)  # restores the path
    (script := tmp_path / "script.py").write_text(EXPLAINED)
    options = ["-n", "1024", "--rank", "1023", "--html", str(tmp_path / "plan.html")]
    assert main(["explain", *options, str(script)]) == 0
    output, errors = capsys.readouterr()
    assert output.count("Plan for rank 1023") == 1 and "torch.Size([16777216])" in output
    assert re.search(r"all_reduce over tp +64 MiB", output)
    assert "script.py:16 needs a tensor's values" in errors
    assert "all_reduce over tp" in (tmp_path / "plan.html").read_text()


def test_doctor_finds_all_well(capsys):
    assert main(["doctor"]) == 0
    assert re.search(r"Collective +ok +2 \w+ ranks gathered over", capsys.readouterr().out)


def test_doctor_says_how_to_mend_a_compiler(monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(doctor, "_collective", str)
    assert main(["doctor"]) == 1
    assert re.search(r"Compiler +FAILED .*install g\+\+", capsys.readouterr().out)


@pytest.mark.exhaustive
def test_calibrate_writes_a_cluster_for_explain_to_estimate_on(tmp_path):
    cluster, page = tmp_path / "cluster.json", tmp_path / "plan.html"
    succeeded(launch("python", 1, *SHARDFUSE, "calibrate", "-n", 2, "--output", cluster))
    measured = Cluster.load(cluster)
    assert (measured.devices, measured.devices_per_host, measured.is_gpu) == (2, 2, False)
    options = ("-n", 2, "--cluster", cluster, "--optimizer", "AdamW", "--html", page)
    printed = succeeded(launch("python", 1, *SHARDFUSE, "explain", *options, *SHARDFUSE, "demo"))
    assert re.search(r"^Estimate: \d", printed, re.M) and "Estimate: " in page.read_text()
