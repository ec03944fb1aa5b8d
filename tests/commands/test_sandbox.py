"""`shardfuse explain` changes no file, and its script cannot tell."""

import os
import shutil
import sqlite3
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import tokenizers
import torch

from shardfuse.commands.sandbox import Sandbox
from tests.launchers import ROOT, launch, succeeded


def populate(folder):
    for name in ("log", "weights.npy", "run/step1/model.pt", "run/step2/model.pt", "data/a/b"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"real {name}")
    (folder / "latest").symlink_to("run/step2")
    return folder


def contents(folder):
    return {
        str(path.relative_to(folder)): path.is_file() and path.read_bytes()
        for path in folder.rglob("*")
    }


def stamps(folder):
    return {path: (path.lstat().st_mtime_ns, path.lstat().st_mode) for path in folder.rglob("*")}


def write_and_append():
    with open("log", "a") as log, open(file=b"weights.npy", mode="r+") as weights:
        log.write(" and more")
        weights.write("R")
    Path("data/new").write_text(Path("log").read_text())
    os.truncate("data/a/b", 2)
    os.close(os.open("run/step1/model.pt", os.O_WRONLY | os.O_TRUNC))
    with pytest.raises(FileExistsError, match=r"'run/step2/model\.pt'"):
        Path("run/step2/model.pt").touch(exist_ok=False)
    with pytest.raises(FileNotFoundError, match="'absent/file'"):
        Path("absent/file").write_text("")


def rotate_checkpoints():
    os.makedirs("run/step3/rank0")
    with tempfile.NamedTemporaryFile("w", dir="run/step3", delete=False) as file:
        file.write("new")
    os.replace(file.name, "run/step3/model.pt")
    os.remove("latest")
    shutil.rmtree("run/step1")
    shutil.move("run/step2", "run/best")
    shutil.copytree("run/best", "kept")
    Path("run/best/model.pt").write_text("better")
    assert sorted(os.listdir("run")) == ["best", "step3"] and not os.path.exists("run/step1")
    with pytest.raises(OSError, match="not empty"):
        os.rmdir("data")


def save_and_load():
    np.save("weights", np.arange(3))
    assert np.load("weights.npy").tolist() == [0, 1, 2]
    torch.save(torch.ones(2), "run/step1/model.pt")
    assert torch.load("run/step1/model.pt", mmap=True).tolist() == [1, 1]
    safetensors.torch.save_file({"x": torch.ones(2)}, "log")
    assert safetensors.torch.load_file("log")["x"].tolist() == [1, 1]
    tokenizers.Tokenizer(tokenizers.models.BPE()).save("run/step2/model.pt")
    assert tokenizers.Tokenizer.from_file("run/step2/model.pt").get_vocab_size() == 0
    with closing(sqlite3.connect("runs.db")) as database:
        database.execute("create table runs (loss)")
    with tarfile.open("data/a/b", "w") as archive:
        archive.addfile(tarfile.TarInfo("empty"))
    os.remove("run/step1/model.pt")  # it has a random number in it


def work_elsewhere():
    os.chmod("log", 0o700)
    os.utime("weights.npy", (0, 0))
    os.link("data/a/b", "twin")
    Path("twin").write_text("both")
    folder = os.open("run/step1", os.O_RDONLY)
    os.unlink("model.pt", dir_fd=folder)
    os.close(folder)
    os.mkdir("out")
    os.chdir("out")
    shutil.copy("../log", "copy")
    assert os.listdir() == ["copy"]
    os.chdir("..")


@pytest.mark.parametrize(
    "script", [write_and_append, rotate_checkpoints, save_and_load, work_elsewhere]
)
def test_a_script_sees_what_it_would_in_a_real_run(tmp_path, monkeypatch, script):
    real, dry = populate(tmp_path / "real"), populate(tmp_path / "dry")
    before = contents(dry), stamps(dry)
    monkeypatch.chdir(real)
    script()
    monkeypatch.chdir(dry)
    with Sandbox(is_final=False):
        script()
        seen = contents(dry)
    assert seen == contents(real)
    assert (contents(dry), stamps(dry)) == before


SCRIPT = """
import atexit, io, os, pathlib, subprocess
import torch
from safetensors.torch import save_file
import shardfuse as sf

atexit.register(lambda: pathlib.Path("log").write_text("at exit"))
model = torch.nn.Linear(4, 4)
torch.save(model.state_dict(), "latest/model.pt")
save_file(model.state_dict(), "weights.npy")
subprocess.run("echo lost > log; rm -r data", shell=True, capture_output=True)
with sf.FusionDefinition() as fd:
    fd.add_output(fd.ops.neg(fd.define_tensor([4, 4])))
sf.load_safetensors(model, "weights.npy")
fd.execute([model.weight.detach()])
io.FileIO("log", "w")
"""


def test_the_command_writes_only_its_own_reports(tmp_path):
    folder = populate(tmp_path / "work")
    (folder / "script.py").write_text(SCRIPT)
    before = contents(folder)
    (scratch := tmp_path / "scratch").mkdir()
    flags = {"NVFUSER_DUMP": "fusion_ir", "SHARDFUSE_DUMP_DIR": tmp_path / "dumps"}
    command = ("-m", "shardfuse", "explain", "-n", "2", "--html", "../plan.html", "script.py")
    job = launch("python", 1, *command, cwd=folder, PYTHONPATH=ROOT, TMPDIR=scratch, **flags)
    assert "Plan for rank 0" in succeeded(job)
    assert "script.py:16 opens a file in a way" in job.stderr and "Traceback" not in job.stderr
    assert contents(folder) == before and not list(scratch.glob("shardfuse-*"))
    assert "neg" in (tmp_path / "plan.html").read_text()
    assert "neg" in (tmp_path / "dumps/rank0.txt").read_text()
