"""Whatever goes wrong, every rank hears of it, and neither the checkpoint nor the model is lost."""

import os
import pickle
import re

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn, optim

import shardfuse as sf
from shardfuse.multidevice.simulator import simulate
from tests.frontend.pytorch.files import saving_job
from tests.frontend.pytorch.files.interruptions import after_each_failure, as_if_killed
from tests.frontend.pytorch.files.test_checkpoints import SHARDINGS, adamw, blank, exactly, made
from tests.launchers import LAUNCHERS, launch, succeeded
from tests.test_files import full_disk

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

sharded = SHARDINGS["rows"][1]


def contents(folder):
    return {x.name: x.read_bytes() for x in folder.iterdir()}


@pytest.fixture
def folder(tmp_path):
    def save(job):
        model = sharded(made())
        sf.save_checkpoint(tmp_path / "run", model, adamw(model), step=1)

    simulate(2, save)
    return tmp_path / "run"


def check_load_fails(folder, match, new=blank, given=lambda model: {}):
    def load(job):
        model = sharded(net)
        with pytest.raises(sf.ShardfuseError, match=match) as raised:
            sf.load_checkpoint(folder(job) if callable(folder) else folder, model, **given(model))
        exactly(sf.full_state_dict(model), net.state_dict())
        return raised.value

    net = new()
    return simulate(2, load)


def test_no_checkpoint(tmp_path):
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "absent", tmp_path / "file"):
        assert not sf.has_checkpoint(path)
        errors = check_load_fails(path, "there is no checkpoint in")
        assert all(isinstance(error, FileNotFoundError) for error in errors)


def test_a_checkpoint_that_one_rank_lacks_is_not_a_missing_one(folder):
    errors = check_load_fails(lambda job: folder / ("x" * job.rank()), "only some ranks find one")
    assert not any(isinstance(error, FileNotFoundError) for error in errors)


def flipped(data):
    at = data.index(made().up.weight[3:].detach().numpy().tobytes())
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    ("pattern", "change", "match"),
    [
        (".metadata", lambda data: b"", "metadata is damaged"),
        (".metadata", lambda data: data[:-9], "metadata is damaged"),
        (
            ".metadata",
            lambda data: pickle.dumps(dcp.ChunkStorageMetadata([], [])),
            "is not a checkpoint's",
        ),
        ("*-1.distcp", lambda data: data[: len(data) // 2], "is missing or cut short"),
        ("*-1.distcp", None, "is missing or cut short"),
        ("*-1.distcp", flipped, "on rank 1: model.up.weight in .* has changed since its save"),
    ],
)
def test_a_damaged_folder(folder, pattern, change, match):
    (file,) = folder.glob(pattern)
    file.write_bytes(change(file.read_bytes())) if change else file.unlink()
    check_load_fails(folder, match)
    sf.save_checkpoint(folder, made())
    assert len(contents(folder)) == 2


@pytest.mark.parametrize("change", [flipped, lambda data: bytes(len(data))])
def test_a_damaged_folder_that_torch_wrote(tmp_path, change):
    dcp.save({"model": made().state_dict()}, checkpoint_id=tmp_path, no_dist=True)
    (file,) = tmp_path.glob("*.distcp")
    file.write_bytes(change(file.read_bytes()))
    check_load_fails(tmp_path, "has changed since its save")


@pytest.mark.parametrize(
    ("changes", "match"),
    [
        ({"more": nn.Parameter(torch.ones(1))}, "its model lacks more"),
        ({"unused": None}, "its model has unused, which the one to load lacks"),
        ({"seen": torch.arange(4)}, r"model.seen is \[3\], and the one to load is \[4\]"),
        ({"seen": torch.ones(3, dtype=torch.uint8)}, "int64, which torch.uint8 cannot hold"),
    ],
)
def test_another_model(folder, changes, match):
    net = blank()
    for name, value in changes.items():
        setattr(net, name, value)
    check_load_fails(folder, match, lambda: net)


def test_weights_that_are_tied_only_in_the_model(tmp_path):
    untied = made()
    untied.twin.weight = nn.Parameter(untied.up.weight.detach().clone())
    sf.save_checkpoint(tmp_path, untied)
    sf.load_checkpoint(tmp_path, blank())
    untied.twin.weight.data[5, 3] += 1
    sf.save_checkpoint(tmp_path, untied)
    check_load_fails(tmp_path, "on rank 1: its model.up.weight and model.twin.weight differ")


def regrouped(model):
    return optim.AdamW([{"params": x["params"]} for x in reversed(adamw(model).param_groups)])


@pytest.mark.parametrize(
    ("name", "make", "match"),
    [
        ("optimizer", lambda x: optim.SGD(x.parameters()), "is AdamW, and the one to load is SGD"),
        ("optimizer", lambda x: optim.AdamW(x.parameters()), "has 2 parameter groups"),
        ("optimizer", regrouped, "its optimizer's group 0 lacks scale"),
        ("optimizer", lambda x: adamw(blank()), "its optimizer's group 0 lacks #0"),
        ("optimizer", lambda x: [adamw(x)], "pass one optimizer"),
        ("scaler", lambda x: torch.amp.GradScaler("cpu"), "no scaler, only model, optimizer, step"),
        ("step", lambda x: torch.amp.GradScaler("cpu"), "its step is a Python value"),
        ("history", lambda x: [], "history has no load_state_dict"),
    ],
)
def test_other_objects(folder, name, make, match):
    check_load_fails(folder, match, given=lambda model: {name: make(model)})


def test_an_object_that_refuses_its_state(tmp_path):
    sf.save_checkpoint(tmp_path, made(), scaler=torch.amp.GradScaler("cpu", enabled=False))
    given = {"scaler": torch.amp.GradScaler("cpu")}
    check_load_fails(tmp_path, "state dict is empty", given=lambda model: given)


def test_a_buffer_that_would_stay_on_the_meta_device(folder):
    (net := blank()).register_buffer("table", torch.ones(2, device="meta"), persistent=False)
    with pytest.raises(sf.ShardfuseError, match="table would stay on the meta device"):
        sf.load_checkpoint(folder, net)


@pytest.mark.parametrize(
    ("given", "match"),
    [
        (lambda at, rank: {"hook": rank and (lambda: 0)}, "on rank 1: hook cannot be pickled"),
        (lambda at, rank: {"nets": [made()]}, "nets holds a Net, which has a state_dict"),
        (lambda at, rank: {"model": made().to("meta")}, "model.scale is on the meta device"),
        (lambda at, rank: {"model": {}}, "pass a torch.nn.Module"),
        (lambda at, rank: {"loss": 1} if rank else {}, "on rank 1 it is given model, loss"),
        (lambda at, rank: {"path": at / ".metadata" / "inner"}, "Not a directory"),
        (lambda at, rank: {"path": at.with_name("run" + "x" * rank)}, "cannot see the file"),
        (lambda at, rank: {"path": "scheme://bucket"}, "not a path on a file system"),
    ],
)
def test_a_save_that_fails(folder, given, match):
    def save(job):
        arguments = {"path": folder, "model": sharded(made())} | given(folder, job.rank())
        with pytest.raises(sf.ShardfuseError, match=match):
            sf.save_checkpoint(**arguments)

    before = contents(folder)
    simulate(2, save)
    assert contents(folder) == before


def test_a_full_disk(folder):
    before = contents(folder)
    with pytest.raises(sf.ShardfuseError, match=r"too large.*free space"), full_disk():
        sf.save_checkpoint(folder, nn.Linear(256, 256))
    assert contents(folder) == before


def test_a_save_by_one_rank(folder):
    def run(job):
        with pytest.raises(sf.ShardfuseError, match="out of step" if job.rank() else "every rank"):
            job.barrier() if job.rank() else sf.save_checkpoint(folder, made())

    simulate(2, run)


def test_other_files_stay(folder, tmp_path):
    others = dict.fromkeys(["notes.txt", "__0_0.distcp", "shardfuse-old.distcp"], b"mine")
    for name, data in others.items():
        (folder / name).write_bytes(data)
    sf.save_checkpoint(folder, made())
    assert contents(folder).items() >= others.items() and len(contents(folder)) == 5
    (tmp_path / ".metadata").write_text("mine")
    with pytest.raises(sf.ShardfuseError, match="would be overwritten"):
        sf.save_checkpoint(tmp_path, made())
    assert (tmp_path / ".metadata").read_text() == "mine"


def step_in(folder):
    """Both readers must find the weights that belong to it."""
    step, theirs = sf.load_checkpoint(folder, model := blank())["step"], blank().state_dict()
    dcp.load({"model": theirs}, checkpoint_id=folder, no_dist=True)
    for state in (model.state_dict(), theirs):
        exactly(state, (made() if step == 1 else blank()).state_dict())
    return step


def test_a_kill_before_each_file_operation(folder):
    copies = as_if_killed(folder, lambda: sf.save_checkpoint(folder, blank(), step=2))
    steps = [*map(step_in, copies)]
    assert steps == sorted(steps) and set(steps) == {1, 2}
    for copy in copies:
        sf.save_checkpoint(copy, made())
        assert len(contents(copy)) == 2


def test_a_failure_of_each_file_operation(folder):
    outcomes = after_each_failure(folder, lambda copy: sf.save_checkpoint(copy, blank(), step=2))
    found = {(has_raised, step_in(copy)) for copy, has_raised in outcomes}
    assert found == {(True, 1), (True, 2), (False, 2)}


@pytest.mark.exhaustive
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_real_ranks_need_no_set_up_and_wait_for_a_slow_disk(tmp_path, launcher):
    job = launch(launcher, 2, saving_job.__file__, "slow", tmp_path, SHARDFUSE_TIMEOUT=4)
    assert succeeded(job).count("done") == 2
    assert saving_job.step_in(tmp_path) == 1


@pytest.mark.exhaustive
def test_twenty_kills_at_random_moments_lose_nothing(tmp_path):
    """Each job resumes from what the last one left, and is killed in one of its saves."""
    output = succeeded(launch("python", 1, saving_job.__file__, "kills", tmp_path))
    finished = [int(step) for step in re.findall(r"killed after step (\d+)", output)]
    copies = [tmp_path / f"after-{number}" for number in range(20)]
    for copy, step in zip(copies, finished, strict=True):
        assert saving_job.step_in(copy) in (step, step + 1)
    # The kills did come while there were files of two saves, and those never piled up.
    assert max(len(os.listdir(copy)) for copy in copies) in (5, 6)
