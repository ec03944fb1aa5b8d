import copy
import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardfuse as sf
from benchmarks import jobs
from shardfuse.errors import InputError, LimitError
from shardfuse.frontend.pytorch.autoplan.search import _Search
from shardfuse.frontend.pytorch.autoplan.survey import on_meta
from shardfuse.frontend.pytorch.autoplan.writing import arranged, as_python
from shardfuse.multidevice.simulator import simulate

# Slow enough that a tiny model is worth sharding.
CLUSTER = replace(
    sf.Cluster.h100(2), is_gpu=False, flops=1e9, attention_flops=1e9, memory_rate=1e9,
    host_bandwidth=1e8, host_all_reduce_bandwidth=1e8, host_latency=1e-7, launch_seconds=1e-9,
)  # fmt: skip
SMALL = {
    "mlp": lambda: jobs.mlp(16, 4, 8),
    "llama": lambda: jobs.llama(16, 2, 8, 64),
    "vit": lambda: jobs.vit(16, 2, 8, 16),
    "experts": lambda: jobs.experts(16, 2, 8, 64),
}


def pasted(text):
    exec(text, names := {})
    return names["mesh"], names["plan"], names["options"]


def assert_matches_one_device(model, args, text, ranks):
    alone = copy.deepcopy(model)
    (loss := alone(*args)).backward()

    def step(_):
        mesh, plan, options = pasted(text)
        parallel = sf.parallelize(copy.deepcopy(model), mesh, plan, **options)
        (own := parallel(*args)).backward()
        torch.testing.assert_close(own, loss)
        for x, y in zip(parallel.parameters(), alone.parameters(), strict=True):
            torch.testing.assert_close(x.grad.full(), y.grad)

    simulate(ranks, step)


def chosen_for(job, **changes):
    return sf.autoplan(job.model, job.args, cluster=replace(CLUSTER, **changes), optimizer="adamw")


@pytest.mark.parametrize(("width", "rows", "axis"), [(16, 4096, "dp"), (256, 4, "tp")])
def test_it_cuts_what_is_large(width, rows, axis):
    job = jobs.mlp(width, 2, rows)
    chosen = chosen_for(job)
    assert list(chosen.mesh.names) == [axis]
    assert pasted(str(chosen)) == (chosen.mesh, chosen.plan, chosen.options)
    assert_matches_one_device(job.model, job.args, str(chosen), 2)


def test_a_tight_limit_gives_a_leaner_plan():
    job = jobs.mlp(16, 4, 4096)
    loose = chosen_for(job).estimate
    tight = chosen_for(job, memory_bytes=int(0.8 * loose.peak_bytes))
    assert tight.estimate.peak_bytes <= 0.8 * loose.peak_bytes
    assert_matches_one_device(job.model, job.args, str(tight), 2)


def test_when_nothing_fits_it_says_how_many_devices_would():
    job = jobs.mlp(256, 2, 64)
    with pytest.raises(LimitError, match="for optimizer state") as refusal:
        chosen_for(job, memory_bytes=600_000)
    enough = int(re.search(r"About (\d+) devices would do", str(refusal.value))[1])
    assert chosen_for(job, memory_bytes=600_000, devices=enough).estimate.fits


class Oddly(nn.Module):
    """No list, no Linear, and no usual name."""

    def __init__(self):
        super().__init__()
        self.a, self.b = (nn.Parameter(torch.randn(x) / 9) for x in ([64, 1024], [1024, 64]))

    def forward(self, x):
        return (F.gelu(x @ self.a) @ self.b).square().mean()


def test_the_solver_finds_columns_then_rows_with_no_names():
    model, args = Oddly(), (torch.randn(8, 64),)
    chosen = sf.autoplan(model, args, cluster=CLUSTER, optimizer="adamw")
    assert chosen.plan == {"a": sf.P(None, "tp"), "b": sf.P("tp")}
    assert model.a.is_cpu and model.a.grad is None


def test_results_too_large_to_gather_stay_where_they_are():
    model, x = nn.Linear(8, 64), torch.randn(4096, 8)
    with torch.no_grad():
        chosen = sf.autoplan(model, x, cluster=replace(CLUSTER, memory_bytes=1 << 20))

    def call(_):
        made = sf.parallelize(copy.deepcopy(model), chosen.mesh, chosen.plan, **chosen.options)(x)
        assert made.local.shape == (2048, 64)
        torch.testing.assert_close(made.full(), model(x))

    simulate(2, call)


def test_bad_arguments():
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    with pytest.raises(TypeError, match="takes a torch"):
        sf.autoplan(F.relu, x, cluster=CLUSTER)
    with pytest.raises(TypeError, match="expected a Cluster"):
        sf.autoplan(model, x, cluster=8)
    with pytest.raises(InputError, match="sharded already"):
        sf.autoplan(sf.parallelize(model, sf.DeviceMesh([0]), {}), x, cluster=CLUSTER)


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", SMALL)
def test_choices_of_every_kind_match_one_device(name):
    """Until any two of their features have been seen together, or it has run eight."""
    torch.manual_seed(0)
    job = SMALL[name]()
    search = _Search(on_meta(job.model), job.args, {}, replace(CLUSTER, devices=4), "adamw")
    choices, seen = list(search._rough), set()

    def pairs(choice):
        counts = [*choice.sizes.values(), choice.microbatches]
        own = [n for n, x in enumerate([*(n > 1 for n in counts), *choice[4:-1]]) if x]
        return {(a, b) for a in own for b in own}

    for _ in range(8):
        choice = max(choices, key=lambda x: (len(pairs(x) - seen), -x.microbatches))
        if pairs(choice) <= seen:
            break
        seen |= pairs(choice)
        own = arranged(choice, search._survey, job.args, search._choices.stages(choice.pp)[0])
        print(choice)
        assert_matches_one_device(job.model, job.args, "\n".join(as_python(own)), 4)


@pytest.mark.exhaustive
def test_weights_are_cast_before_they_are_gathered_outside_a_loop_of_microbatches():
    """With the sequence cut too, some products are left outside the loop."""
    job, cluster = SMALL["llama"](), replace(CLUSTER, devices=4)
    with torch.autocast("cpu", torch.bfloat16):
        search = _Search(on_meta(job.model), job.args, {}, cluster, "adamw")
        name = "2 FSDP x 2 tensor, sequence parallel, 2 microbatches, 25% recomputed"
        search.plan(choice := next(x for x in search._rough if str(x) == name))
    assert search._estimates[choice].fits
