"""What a rank holds under FSDP, in a ring and in a pipeline. Each command is a job of its own.

    mpirun -n 4 python benchmarks/memory.py dp|fsdp|ring|pipeline [--microbatches 16]

Memory is the rise of the peak resident size, on the rank where that is highest. Blocks and
microbatches are counted in the variables of the running host program, after each of its lines.
"""

import argparse
import contextlib
import gc
import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
import torch.nn.functional as F

import shardfuse as sf
from examples.training import Regressor
from shardfuse.ir.graph.layout import layout_of
from shardfuse.multidevice.host.host_ir import Post, walk
from shardfuse.multidevice.host.variables import indexed_variables, wait_name

LAYERS = 12


def resident_mebibytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


@contextlib.contextmanager
def peak_rise(found):
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_mebibytes("VmRSS")
    yield
    found.append(resident_mebibytes("VmHWM") - before)


def highest(job, number):
    return max(map(float, job.control.exchange(str(number), "comparing figures")))


def most_at_once(plan, call, count):
    """The highest `count` of the tensors that the call holds, or has on their way to it."""
    named = {tensor.name: tensor for tensor in plan._fusion.tensors()}
    for _, post in walk(plan._program.steps):
        if isinstance(post, Post) and post.target:
            named[wait_name(post)] = named[post.target.name]
    indices, counts = indexed_variables(plan._program.steps), []

    def held(tensor, value, inner, at):
        if not inner:
            return [(tensor, layout_of(tensor).at_steps(at))]
        steps = ((own, {**at, inner[0]: step}) for step, own in value.items())
        return [x for own, later in steps for x in held(tensor, own, inner[1:], later)]

    def trace(frame, event, argument):
        if frame.f_code.co_filename != "<shardfuse host program>":
            return None
        variables = dict(frame.f_locals)
        at = {name: value for name, value in variables.items() if type(value) is int}
        own = ((named[x], variables[x], indices.get(x), at) for x in variables if x in named)
        counts.append(count([pair for given in own for pair in held(*given)]))
        return trace

    sys.settrace(trace)
    call()
    sys.settrace(None)
    return max(counts)


def remote_blocks(held):
    """Keys and values that have come from other ranks, counted in pairs.

    `held` has each tensor with its layout, in which the steps are numbers.
    """

    def is_moved_input(x):
        while x.producer is not None and x.producer.op.name in ("set", "carry", "next"):
            x = x.producer.inputs[0]
        return x.producer is None

    return sum(any(d.step for d in layout.streams) and is_moved_input(x) for x, layout in held) / 2


def microbatches(held):
    return len({d.step for _, layout in held for d in layout.streams if d.ring is None})


def training_peak(make_parallel, width, rows):
    """Of three AdamW steps, from before there are parameters. A narrow model goes first, so that
    what is imported and compiled on the way is not counted."""
    peaks = []
    for own_width in (64, width):
        with peak_rise(peaks):
            with sf.meta_parameters():
                model = Regressor(LAYERS, own_width)
            parallel = make_parallel(model).to_empty(device="cpu")
            torch.manual_seed(0)  # copies of a weight must be the same
            for weight in parallel.parameters():
                weight.local.normal_(std=0.01)
            optimizer, batch = (
                torch.optim.AdamW(parallel.parameters()),
                torch.ones(2, rows, own_width),
            )
            for _ in range(3):
                parallel(*batch).backward()
                optimizer.step()
                optimizer.zero_grad()
    return peaks[-1], parallel, batch


def data_parallel(job, options):
    mesh = sf.DeviceMesh(range(job.size()), ["dp"])
    plan = {"*": sf.P("dp", stored="dp")} if options.command == "fsdp" else {}
    peak, parallel, _ = training_peak(
        lambda model: sf.parallelize(model, mesh, plan, in_specs=sf.P("dp")), 768, rows=16
    )
    size = sum(weight.numel() for weight in parallel.parameters()) * 4 / 2**20
    return f"{highest(job, peak):.0f} MiB, for {size:.0f} MiB of parameters"


def pipeline(job, options):
    def staged(model):
        stages = (sf.DeviceMesh([n * job.size() // LAYERS]) for n in range(LAYERS))
        plan = {f"blocks.{n}.*": (sf.P(), stage) for n, stage in enumerate(stages)}
        mesh = sf.DeviceMesh(range(job.size()))
        return sf.parallelize(model, mesh, plan, microbatches=options.microbatches)

    peak, parallel, batch = training_peak(staged, 256, rows=8192)
    live = most_at_once(parallel.explain(*batch), lambda: parallel(*batch), microbatches)
    each = job.control.exchange(str(live), "comparing counts")
    return f"{highest(job, peak):.0f} MiB; the most microbatches live, by stage: {', '.join(each)}"


def ring(job, options):
    mesh = sf.DeviceMesh(range(job.size()), ["cp"])
    attend = sf.compile(lambda *x: F.scaled_dot_product_attention(*x, is_causal=True))
    heads = [sf.shard(x, mesh, sf.P(None, None, "cp")) for x in torch.randn(3, 1, 8, 4099, 64)]
    most = most_at_once(attend.explain(*heads), lambda: attend(*heads), remote_blocks)
    return f"at most {highest(job, most):g} remote blocks of keys and values"


def main():
    commands = {"dp": data_parallel, "fsdp": data_parallel, "ring": ring, "pipeline": pipeline}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("command", choices=commands)
    parser.add_argument("--microbatches", type=int, default=16)
    options, job = parser.parse_args(), sf.multidevice.Communicator.instance()
    report = commands[options.command](job, options)
    if job.rank() == 0:
        print(f"{options.command}: {report}")


if __name__ == "__main__":
    main()
