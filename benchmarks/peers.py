"""shardfuse beside DTensor, hand-written code and JAX, on the seven workloads.

    pip install -e ".[benchmarks]"
    mpirun -n 2 python benchmarks/peers.py [--out results] [--only tiny] [--scale 10]

Under torchrun, or on GPUs, the hand-written code uses torch.distributed. Each rank has one thread.
Every result is checked, and the contenders take turns. It writes peers.json and peers.svg.
"""

import argparse
import functools
import json
import math
import os
import platform
import statistics
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parent.parent)
# Every first call is from a cold cache. Ranks that share one of torch.compile's get wrong results.
CACHE = tempfile.TemporaryDirectory(prefix="shardfuse-peers-")
os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", CACHE.name)
os.environ.setdefault("SHARDFUSE_CACHE_DIR", CACHE.name)
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"

import torch  # noqa: E402
from torch.distributed.device_mesh import init_device_mesh  # noqa: E402

import shardfuse as sf  # noqa: E402
from benchmarks import by_hand, contenders  # noqa: E402
from benchmarks.workloads import workloads  # noqa: E402

OURS = "shardfuse"
PEERS = ("DTensor", "DTensor compiled", "by hand", "by hand compiled", "JAX")
SECONDS_A_TURN = 0.05


def parsed_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--only", nargs="+", choices=workloads(), default=list(workloads()))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--scale", type=float, default=1.0, help="times the tokens or the rows")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--no-chart", dest="draws", action="store_false")
    options = parser.parse_args()
    needed = ["matplotlib"] * options.draws + ["jax"] * ("JAX" in options.peers)
    if not all(map(find_spec, needed)):
        parser.error("this needs matplotlib and JAX; install the 'benchmarks' extra")
    return options


def best_seconds(function):
    times = []
    for _ in range(5):
        torch.distributed.barrier()
        started = time.perf_counter()
        function()
        contenders.synchronize()
        times.append(time.perf_counter() - started)
    return contenders.slowest(min(times))


def machine_rates(device):
    """Each rank's bytes and flops a second, with all ranks busy. A copy reads and writes."""
    source, target = torch.ones(2, 1 << 24, device=device)
    matrix, linear = torch.ones(1024, 1024, device=device), sf.compile(torch.nn.functional.linear)
    products = (lambda: matrix @ matrix, lambda: linear(matrix, matrix))
    copying = best_seconds(lambda: target.copy_(source))
    return 2 * source.nbytes / copying, 2 * 1024**3 / min(map(best_seconds, products))


def floor_seconds(workload, wholes, ranks, rates):
    """To read each input and write each result once, in main memory; or for the flops."""
    results = torch.utils._pytree.tree_leaves(workload.function(*(x.to("meta") for x in wholes)))
    axes = [*(a.axis for a in workload.arguments), *[workload.result_axis] * len(results)]
    pairs = zip([*wholes, *results], axes, strict=True)
    moved = sum(x.nbytes / (1 if axis is None else ranks) for x, axis in pairs)
    return max(moved / rates[0], workload.flops / ranks / rates[1])


def measure(workload, wholes, makers, rounds):
    running, report = {}, {}
    for name, make in makers.items():
        try:
            contender = make()
            report[name] = {"first_s": contender.first(workload, wholes), "times": []}
        except Exception as error:
            if name == OURS:
                raise
            report[name] = {"failure": f"{type(error).__name__}: {str(error)[:200]}"}
        if contenders.slowest(float("failure" in report[name])):
            report[name] = {"failure": report[name].get("failure", "on another rank")}
        else:
            running[name] = contender, math.ceil(SECONDS_A_TURN / contender.seconds(2))
    for _ in range(rounds):
        for name, (contender, calls) in running.items():
            report[name]["times"].append(contender.seconds(calls) * 1e3)
    for name in running:
        low, median, high = statistics.quantiles(report[name].pop("times"), method="inclusive")
        report[name] |= {"median_ms": median, "quartiles_ms": [low, high]}
    return report


def gain(report):
    """Over the fastest peer."""
    times = [
        entry["median_ms"]
        for name, entry in report.items()
        if name != OURS and "median_ms" in entry
    ]
    return min(times, default=math.nan) / report[OURS]["median_ms"]


def row(name, result):
    def cell(entry):
        if "failure" in entry:
            return "fails"
        low, high = entry["quartiles_ms"]
        return f"{entry['median_ms']:.3g} ±{(high - low) / 2 / entry['median_ms']:.0%}"

    cells = "".join(f"{cell(entry):>18}" for entry in result["contenders"].values())
    first = result["contenders"][OURS]["first_s"]
    return f"{name:18}{cells}{result['floor_ms']:9.2g}{result['gain']:7.2f}{first:9.2f}"


def draw(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 1.5 * len(results)), layout="constrained")
    panels = figure.subplots(len(results), squeeze=False)[:, 0]
    for axes, (name, result) in zip(panels, results.items(), strict=True):
        entries = result["contenders"]
        times = [entry.get("median_ms", 0) for entry in entries.values()]
        colours = ["tab:orange" if contender == OURS else "tab:gray" for contender in entries]
        bars = axes.barh(list(entries), times, color=colours)
        axes.bar_label(bars, [f"{ms:.3g}" if ms else "fails" for ms in times], padding=3)
        axes.axvline(result["floor_ms"], color="black", linestyle=":")
        axes.set(xlim=(0, 1.12 * max(times)), ylim=(len(times) - 0.5, -0.5))
        axes.set_title(name, loc="left")
    panels[-1].set_xlabel("median ms a call; the dotted line is the floor")
    figure.savefig(path)


def main():
    options, job = parsed_options(), sf.multidevice.Communicator.instance()
    torch.set_num_threads(1)
    job.process_group()
    device, say = job.device(), print if job.rank() == 0 else lambda *_, **__: None
    if device.type == "cuda":
        torch.cuda.set_device(device)
    mesh, rates = init_device_mesh(device.type, (job.size(),)), machine_rates(device)
    transport = job.transport(device).name
    team = by_hand.Mpi() if transport == "mpi" else by_hand.TorchDistributed()
    jax = contenders.Jax(options.scale) if "JAX" in options.peers else None
    compiled, names = functools.partial(torch.compile, dynamic=False), (OURS, *options.peers)
    say(
        f"{'median ms':18}{''.join(f'{n:>18}' for n in names)}{'floor':>9}{'gain':>7}{'first s':>9}"
    )
    results = {}
    for name in options.only:
        workload = workloads(options.scale)[name]
        wholes = workload.wholes()
        given, bound = (workload, [x.to(device) for x in wholes], mesh), functools.partial
        makers = {
            OURS: bound(contenders.with_shardfuse, *given),
            "DTensor": bound(contenders.with_dtensor, *given, lambda f: f),
            "DTensor compiled": bound(contenders.with_dtensor, *given, compiled),
            "by hand": bound(contenders.with_collectives, *given, lambda f: f, team),
            "by hand compiled": bound(contenders.with_collectives, *given, compiled, team),
            "JAX": jax and bound(jax.running, name),
        }
        report = measure(workload, wholes, {n: makers[n] for n in names}, options.rounds)
        floor = floor_seconds(workload, wholes, job.size(), rates) * 1e3
        results[name] = {"contenders": report, "floor_ms": floor, "gain": gain(report)}
        say(row(name, results[name]), flush=True)
    if jax:
        jax.close()
    gains = [result["gain"] for result in results.values() if not math.isnan(result["gain"])]
    mean = statistics.geometric_mean(gains) if gains else math.nan
    say(f"geometric mean of the gains over the fastest peer: {mean:.2f}")
    if job.rank() == 0:
        processor = torch.cuda.get_device_name() if device.type == "cuda" else platform.machine()
        setting = {"device": processor, "ranks": job.size(), "transport": transport}
        setting |= {"torch": torch.__version__, "scale": options.scale, "geometric_mean": mean}
        setting |= {"bytes_per_s": rates[0], "flops_per_s": rates[1], "workloads": results}
        options.out.mkdir(parents=True, exist_ok=True)
        (options.out / "peers.json").write_text(json.dumps(setting, indent=1))
        if options.draws:
            draw(results, options.out / "peers.svg")


if __name__ == "__main__":
    main()
