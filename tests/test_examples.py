"""The demo, GPT-2 and the README's example, as users run them."""

import itertools
import re

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers

from benchmarks.device_checks import PARALLELISMS
from examples import train
from examples.gpt2_fusion import MODEL, define_gpt2, load_gpt2
from examples.training import Regressor, train_beside
from shardfuse import Cluster, DeviceMesh
from shardfuse.commands import demo
from shardfuse.multidevice.execution.executor import Executor
from shardfuse.multidevice.execution.sharding import shard_for_rank
from shardfuse.multidevice.simulator import simulate
from shardfuse.runtime.cuda.nvrtc import compile_cuda
from tests.launchers import LAUNCHERS, ROOT, launch, succeeded

JOBS = [("python", 1), *((launcher, ranks) for launcher in LAUNCHERS for ranks in (1, 2, 4))]
QUICK_JOBS = [("mpirun", 2)]
BLOCK_MEBIBYTES = {1: 324, 2: 162, 4: 81}


@pytest.mark.parametrize(
    ("launcher", "ranks"),
    [
        job if job in QUICK_JOBS else pytest.param(*job, marks=pytest.mark.exhaustive)
        for job in JOBS
    ],
)
def test_gpt2(launcher, ranks):
    output = succeeded(launch(launcher, ranks, "examples/gpt2_fusion.py"))
    assert "computers would one day be able to" in output
    assert f"holds {BLOCK_MEBIBYTES[ranks]} MiB" in output
    collectives = 0 if ranks == 1 else 24
    assert f"{collectives} collectives ({collectives} all-reduces)" in output


def test_demo():
    output = succeeded(launch("mpirun", 2, "-m", "shardfuse", "demo"))
    assert output.count("all_reduce over tp") == 2
    assert float(re.search(r"one-process PyTorch: (\S+)", output)[1]) < demo.TOLERANCE
    assert "ms a call" in output


@pytest.mark.exhaustive
@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("example", PARALLELISMS)
def test_a_parallelisms_example(example, launcher):
    output = succeeded(launch(launcher, 4, f"examples/{example}.py"))
    assert len(re.findall("match(?:es)? one device", output)) == 2 + (example != "overlap")


def test_the_examples_check_can_fail():
    model, other = Regressor(1), Regressor(1)
    with pytest.raises(AssertionError, match="not close"):
        train_beside(model, other, torch.randn(1, 2, 4, 32))


@pytest.mark.parametrize("page", ["README.md", "docs/api.md"])
def test_a_pages_example(tmp_path, page):
    script = tmp_path / "example.py"
    script.write_text(re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)[1])
    assert "all_reduce" in succeeded(launch("mpirun", 2, script))


def test_the_page_of_parallelisms_shows_the_real_plans(tmp_path):
    page, script = (ROOT / "docs/parallelisms.md").read_text(), tmp_path / "page.py"
    script.write_text("".join(re.findall(r"```python\n(.*?)```", page, re.S)))
    printed = succeeded(launch("python", 1, "-m", "shardfuse", "explain", "-n", "2", script))
    steps = re.findall(r"^(?:Plan|  ).*", re.sub(r" +at \S+:\d+", "", printed), re.M)
    assert steps == "".join(re.findall(r"```text\n(.*?)```", page, re.S)).splitlines()


def plans(fd, inputs, whole, ranks):
    def explain(communicator):
        rank, pairs = communicator.rank(), zip(whole, inputs, strict=True)
        shards = [shard_for_rank(x, tv, rank) if tv.mesh else x for x, tv in pairs]
        return Executor(fd.fusion, communicator).explain(shards)

    return simulate(ranks, explain)


@pytest.fixture(scope="module")
def gpt2_shapes():
    _, weights = load_gpt2(DeviceMesh([0]), "meta")
    return {name: weight.shape for name, weight in weights.items()}


def gpt2_plans(shapes, ranks, length):
    config = transformers.AutoConfig.from_pretrained(MODEL)
    fd, weights = define_gpt2(config, shapes, DeviceMesh(range(ranks)))
    tokens = torch.zeros(1, length, dtype=torch.int64, device="meta")
    whole = [tokens, *(torch.empty(shapes[name], device="meta") for name in weights)]
    return plans(fd, fd.fusion.inputs(), whole, ranks)


@pytest.mark.parametrize("ranks", [2, pytest.param(5, marks=pytest.mark.exhaustive)])
def test_gpt2_plan(gpt2_shapes, ranks):
    """On 5 ranks, the 12 heads are 3, 3, 3, 3 and none."""
    for plan in gpt2_plans(gpt2_shapes, ranks, 9):
        assert [(c.kind, c.nbytes) for c in plan.collectives] == [("all_reduce", 9 * 768 * 4)] * 24
        assert not any(collective.is_staged for collective in plan.collectives)
        assert {call.op for call in plan.library_calls} == {"matmul", "linear", "attention"}
        assert len(plan.kernels) <= 4 * 12 + 1
        assert len({kernel.cpu_source for kernel in plan.kernels}) <= 6


@pytest.mark.exhaustive
def test_gpt2_kernels_do_not_depend_on_the_prompt_or_the_rank(gpt2_shapes):
    sources = {
        frozenset(source for k in plan.kernels for source in (k.cpu_source, k.cuda_source))
        for length in (1, 12, 768)
        for plan in gpt2_plans(gpt2_shapes, 2, length)
    }
    assert len(sources) == 1


def test_a_new_prompt_length_compiles_and_plans_nothing(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("SHARDFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("NVFUSER_DUMP", "host_ir")
    fd, weights = load_gpt2(DeviceMesh([0]), "cpu")
    compiled = []
    for length in (7, 1, 12, 65):
        fd.execute([torch.zeros(1, length, dtype=torch.int64), *weights.values()])
        compiled.append(set(tmp_path.iterdir()))
    assert compiled[0] and all(files == compiled[0] for files in compiled)
    assert capsys.readouterr().out.count("===== host_ir") == 1


def test_every_cuda_kernel_compiles(gpt2_shapes):
    found = gpt2_plans(gpt2_shapes, 1, 9) + gpt2_plans(gpt2_shapes, 2, 9)
    for ranks in (1, 2):
        found += plans(*demo.define_block(DeviceMesh(range(ranks))), demo.seeded_inputs(), ranks)
    sources = {kernel.cuda_source for plan in found for kernel in plan.kernels}
    assert len(sources) >= 8
    for source, architecture in itertools.product(sources, ["sm_80", "sm_90", "sm_100"]):
        assert compile_cuda(source, architecture).cubin.startswith(b"\x7fELF")


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", [MODEL, "HuggingFaceTB/SmolLM2-135M-Instruct"])
@pytest.mark.parametrize(("launcher", "ranks"), [("mpirun", 2), ("torchrun", 4)])
def test_generate(launcher, ranks, model):
    output = succeeded(launch(launcher, ranks, "examples/generate.py", "--model", model))
    assert "the same tokens as transformers" in output


@pytest.mark.exhaustive
def test_train_and_resume_on_fewer_ranks(tmp_path):
    def steps(ranks, *more):
        job = launch("torchrun", ranks, "examples/train.py", "--checkpoint", tmp_path, *more)
        return [int(step) for step in re.findall(r"step +(\d+)", succeeded(job))]

    assert steps(4) == list(range(1, 21))
    assert steps(2, "--steps", 23) == [21, 22, 23]


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_train_resumes_from_a_folder_as_the_first_release_wrote_it(tmp_path):
    torch.manual_seed(0)
    optimizer = train.adamw(model := train.Gpt())
    train.train(model, optimizer, range(2))
    moments = {name: optimizer.state[parameter] for name, parameter in model.named_parameters()}
    state = {"model": model.state_dict(), "optimizer": moments}
    dcp.save(state, checkpoint_id=tmp_path, no_dist=True)
    job = launch("mpirun", 2, "examples/train.py", "--checkpoint", tmp_path, "--steps", 4)
    assert re.findall(r"step +(\d+)", succeeded(job)) == ["3", "4"]


@pytest.mark.exhaustive
def test_the_examples_of_autoplan(tmp_path):
    Cluster.h100(2).save(tmp_path / "cluster.json")
    for page, place, ranks in (("README.md", 1, 2), ("docs/estimates.md", 0, 1)):
        code = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)[place]
        (script := tmp_path / "example.py").write_text(code)
        assert "# Estimate: " in succeeded(launch("mpirun", ranks, script, cwd=tmp_path))
