"""How near estimates come to real training steps, and how autoplan's choices compare with people's.

    python benchmarks/estimates.py [--only llama] [--scale 0.75] [--rounds 7]

For each model it calibrates, and then runs the hand-written plans and two automatic ones, as jobs
that take turns. One automatic plan may use all the memory, and the other 1.15 times what the
leanest hand-written plan is estimated to need. Each job first checks itself against one device.

A step includes AdamW. Its memory is a rank's peak resident size, less what the process holds
besides tensors: Python, libraries and plans.
"""

import argparse
import ctypes
import gc
import inspect
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch

import shardfuse as sf
from benchmarks import turns
from benchmarks.jobs import JOBS
from benchmarks.memory import highest, resident_mebibytes
from benchmarks.training import timed
from shardfuse.multidevice.execution.dry_run import dry_run
from shardfuse.runtime.cpu.memory import POOL, RESULTS

WARM_STEPS, TIGHT = 2, 1.15


def job_named(name, scale):
    torch.manual_seed(0)
    width = inspect.signature(JOBS[name]).parameters["width"].default
    return JOBS[name](width=max(round(width * scale / 128), 1) * 128)


def check(parallel, job):
    losses = [model(*job.args) for model in (parallel, job.model)]
    for loss in losses:
        loss.backward()
    torch.testing.assert_close(*losses)
    for own, other in zip(parallel.parameters(), job.model.parameters(), strict=True):
        torch.testing.assert_close(own.grad.full(), other.grad, rtol=1e-3, atol=1e-5)


def resident_after_freeing():
    gc.collect()
    for pool in (POOL, RESULTS):
        pool.release(1 << 60)
    ctypes.CDLL(None).malloc_trim(0)
    return resident_mebibytes("VmRSS")


def serve(options):
    ranks, job = sf.multidevice.Communicator.instance(), job_named(options.job, options.scale)
    if options.plan.endswith(".py"):
        exec(Path(options.plan).read_text(), pasted := {})
        mesh, plan, chosen = pasted["mesh"], pasted["plan"], pasted["options"]
    else:
        mesh, plan, chosen = job.by_hand(ranks.size())[options.plan]
    parallel, args = sf.parallelize(job.model, mesh, plan, **chosen), job.args
    check(parallel, job)
    optimizer = torch.optim.AdamW(parallel.parameters(), 1e-5)
    del job

    def step():
        optimizer.zero_grad()
        parallel(*args).backward()
        optimizer.step()

    def answer(order):
        if order == "forget":
            optimizer.zero_grad()
            resident_after_freeing()
            return Path("/proc/self/clear_refs").write_text("5")
        if order != "peak":
            return timed(ranks, step)[0]
        peak = resident_mebibytes("VmHWM")
        optimizer.zero_grad()
        optimizer.state.clear()
        held = sum(x.nbytes for x in (*(x.local for x in parallel.parameters()), *args))
        return highest(ranks, peak - resident_after_freeing() + held / 2**20) * 2**20

    turns.serve(options.pipes, ranks.rank(), answer)


def explained(job, arrangement, cluster):
    mesh, plan, chosen = arrangement
    with dry_run(0, cluster.devices, print, cluster):
        parallel = sf.parallelize(job.model, mesh, plan, **chosen)
        return parallel.explain(*job.args)


def calibrated(options):
    with tempfile.NamedTemporaryFile() as file:
        command = [sys.executable, "-m", "shardfuse", "calibrate", "-n", str(options.ranks)]
        subprocess.run([*command, "--output", file.name], check=True, stdout=subprocess.DEVNULL)
        return sf.Cluster.load(file.name)


def measured(name, plans, options):
    """By plan, its seconds and its bytes. And the machine's rates meanwhile, as they drift."""
    with ExitStack() as stack:
        jobs, rounds, clusters = {}, [], []
        for plan in plans:
            jobs[plan] = turn = turns.start(stack, options.ranks, ["--job", name, "--plan", plan])
            for order in ["step"] * WARM_STEPS + ["forget", "step"]:
                turn(order)
        for number in range(options.rounds):
            # The first step of a turn finds the caches cold, which those of a real job are not.
            rounds.append([turn("step") and turn("step") for turn in jobs.values()])
            if number % 3 == 0:
                clusters.append(asdict(calibrated(options)))
        times = map(statistics.median, zip(*rounds, strict=True))
        rates = {x: statistics.median_low(own[x] for own in clusters) for x in clusters[0]}
        return {x: (next(times), turn("peak")) for x, turn in jobs.items()}, sf.Cluster(**rates)


def compare(name, folder, options):
    """Returns the errors of the estimates, in time and in memory."""
    cluster, job = calibrated(options), job_named(name, options.scale)
    by_hand, automatic = job.by_hand(options.ranks), {}
    plans = {label: explained(job, own, cluster) for label, own in by_hand.items()}
    tight = int(TIGHT * min(plan.estimate(cluster, "adamw").peak_bytes for plan in plans.values()))
    for limit in (cluster.memory_bytes, tight):
        within = replace(cluster, memory_bytes=limit)
        chosen = sf.autoplan(job.model, job.args, cluster=within, optimizer="adamw")
        automatic[path := str(folder / f"{limit}.py")] = chosen
        plans[path] = explained(job, (chosen.mesh, chosen.plan, chosen.options), cluster)
        Path(path).write_text(str(chosen))
    (found, cluster), errors = measured(name, plans, options), []
    estimates = {label: plan.estimate(cluster, "adamw") for label, plan in plans.items()}
    print(f"{name:58}{'ms':>7}{'est.':>7}{'':7}{'MiB':>7}{'est.':>7}")
    for plan, estimate in estimates.items():
        seconds, nbytes = found[plan]
        errors.append((estimate.seconds / seconds - 1, estimate.peak_bytes / nbytes - 1))
        label = f"autoplan: {automatic[plan].summary}" if plan in automatic else plan
        print(
            f"  {label:56}{seconds * 1e3:7.0f}{estimate.seconds * 1e3:7.0f}{errors[-1][0]:+7.0%}"
            f"{nbytes / 2**20:7.0f}{estimate.peak_bytes / 2**20:7.0f}{errors[-1][1]:+7.0%}"
        )
    for path, chosen in automatic.items():
        limit, (seconds, nbytes) = chosen.estimate.cluster.memory_bytes, found[path]
        fitting = [found[x][0] for x in by_hand if found[x][1] <= limit]
        against = (
            f"{seconds / min(fitting):.2f} of the fastest that fits" if fitting else "none fits"
        )
        print(f"  within {limit / 2**20:.0f} MiB: it uses {nbytes / limit:.0%}; by hand, {against}")
    return errors


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--scale", type=float, default=1, help="times the models' widths")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    for hidden, kind in {"--job": str, "--plan": str, "--pipes": Path}.items():
        parser.add_argument(hidden, type=kind, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        return serve(options)
    with tempfile.TemporaryDirectory() as folder:
        errors = [x for name in options.only for x in compare(name, Path(folder), options)]
    for title, own in zip(("time", "memory"), zip(*errors, strict=True), strict=True):
        sizes = list(map(abs, own))
        print(f"{title}: median error {statistics.median(sizes):.0%}, worst {max(sizes):.0%}")


if __name__ == "__main__":
    main()
