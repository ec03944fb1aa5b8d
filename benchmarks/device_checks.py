"""The checks of gpu_check.py. Each returns a line for the table, or raises."""

import os
import socket
import statistics
import subprocess
import sys
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch

from benchmarks.programs import PROGRAMS, define
from benchmarks.schedulers import SCHEDULER_PROGRAMS
from shardfuse import DeviceMesh, demo
from shardfuse.launch.communicator import Communicator
from shardfuse.launch.transport import Collective, Kind

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# Empty, odd, kept in registers, in shared memory, and split over the grid.
SHAPES = [(0, 8), (37, 1025), (300, 1024), (20, 16384), (3, 20000), (2, 300_000), (70_000, 8)]
SHARE_OF_COPY = 0.85
NOISE = 1.03
PARALLELISMS = ("overlap", "fsdp", "pipeline", "context_parallel", "expert_parallel")

BARE_ALL_REDUCE = """
import sys, torch, torch.distributed as dist
dist.init_process_group("nccl" if sys.argv[1] == "cuda" else "gloo")
dist.all_reduce(ones := torch.ones(1, device=sys.argv[1]))
assert ones.item() == 2
dist.destroy_process_group()
"""


class Unavailable(Exception):
    """The machine cannot do what a check needs, with or without shardfuse."""


def all_checks(device, small):
    checks = {f"values:{name}": partial(values, name, device, small) for name in SCHEDULER_PROGRAMS}
    checks |= {
        "side_stream": partial(side_stream, device),
        "cuda_graph": partial(cuda_graph, device),
        "collectives": partial(collectives, device),
        "demo:1_rank": partial(demo_on_ranks, 1, device),
        "demo:2_ranks": partial(demo_on_ranks, 2, device),
        "demo:2_ranks_graphed": partial(demo_on_ranks, 2, device, NVFUSER_ENABLE="cuda_graph"),
    }
    for dtype in (torch.bfloat16, torch.float32):
        for name in PROGRAMS:
            label = f"speed:{name}:{str(dtype).removeprefix('torch.')}"
            checks[label] = partial(speed, name, dtype, device, small)
    checks |= {f"example:{name}": partial(example, name, device) for name in PARALLELISMS}
    return checks


def misaligned(tensor):
    return torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view(tensor.shape)


def values(name, device, small):
    program, runs = SCHEDULER_PROGRAMS[name], 0
    for dtype in DTYPES:
        fd = define(program, program.inputs(2, 2, dtype, "meta"))
        cases = [program.inputs(*shape, dtype, device) for shape in SHAPES[: 3 if small else None]]
        for inputs in [*cases, list(map(misaligned, cases[2]))]:
            if program.takes(inputs):
                program.check(fd.execute(inputs), inputs)
                runs += 1
    return f"{runs} cases"


def side_stream(device):
    """The input is filled behind slow work on a side stream, so a launch elsewhere reads zeros."""
    program = PROGRAMS["softmax"]
    (x,) = program.inputs(64, 1024, torch.float32, device)
    fd, late, busy = define(program, [x]), torch.zeros_like(x), torch.ones(1 << 24, device=device)
    fd.execute([late])
    synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream()) if device.type == "cuda" else nullcontext():
        for _ in range(200 if device.type == "cuda" else 1):
            busy.sin_()
        outputs = fd.execute([late.copy_(x)])
    synchronize(device)
    program.check(outputs, [x])
    return "ordered after the stream's earlier work"


def cuda_graph(device):
    fd, _ = demo.define_block(DeviceMesh([0]))
    tokens, *weights = demo.seeded_inputs()
    on_device = [weight.to(device) for weight in weights]
    batches = [tokens * scale for scale in (1, 2, -1, 0.5)]
    outputs = [
        fd.execute([batch.to(device), *on_device], _enable_options=["cuda_graph"])[0]
        for batch in batches
    ]
    for batch, output in zip(batches, outputs, strict=True):
        expected = demo.block_in_torch(batch, *weights)
        torch.testing.assert_close(output.cpu(), expected, rtol=0, atol=demo.TOLERANCE)
    inputs = [tokens.to(device), *on_device]
    plain, graphed = (
        milliseconds(partial(fd.execute, inputs, _enable_options=options), device)
        for options in ([], ["cuda_graph"])
    )
    return f"the demo block: {plain:.3f} ms, {graphed:.3f} ms as a graph"


def collectives(device):
    """A plan for one rank has no collective, so each is posted by hand, to a team of one."""
    communicator = Communicator.instance()
    transport = communicator.transport(device)
    for kind in Kind:
        send = torch.arange(6.0, device=device)
        in_place = kind in (Kind.all_reduce, Kind.reduce, Kind.broadcast)
        receive = send.clone() if in_place else torch.zeros_like(send)
        reduction = "sum" if "reduce" in kind else None
        transport.post(Collective(kind, (0,), 0, reduction, (6,), (6,)), send, receive)()
        assert torch.equal(receive, send), f"{kind} gave {receive}"
    return f"{len(Kind)} kinds through {transport.name}"


def example(name, device):
    succeed_on_ranks(2, device, f"examples/{name}.py", PYTHONPATH=str(Path(__file__).parent.parent))
    return "2 ranks match one device"


def succeed_on_ranks(ranks, device, *arguments, **environment):
    if ranks > 1 and (probe := run_ranks(ranks, device, "-c", BARE_ALL_REDUCE, device.type))[0]:
        raise Unavailable(f"torch itself cannot run {ranks} ranks here: {probe[1][-120:]!r}")
    failure, output = run_ranks(ranks, device, *arguments, **environment)
    assert not failure, output[-2000:]
    return output


def demo_on_ranks(ranks, device, **environment):
    output = succeed_on_ranks(ranks, device, "-m", "shardfuse", "demo", **environment)
    return "; ".join(line for line in output.splitlines() if line.startswith(("Largest", "Time")))


def run_ranks(ranks, device, *arguments, **environment):
    """NCCL refuses two ranks on one GPU, unless each claims to be on a host of its own."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(ranks)}
    environment |= {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1", "NCCL_IB_DISABLE": "1"}
    environment |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "LOCAL_RANK": "0"}
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if device.type == "cpu" else {}
    processes = [
        subprocess.Popen(
            ["timeout", "-s", "KILL", "60", sys.executable, *arguments],
            cwd=Path(__file__).parent.parent,
            env=os.environ | environment | {"RANK": str(rank), "NCCL_HOSTID": f"host{rank}"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(ranks)
    ]
    output = "".join(process.communicate()[0] for process in processes)
    return any(process.returncode for process in processes), output


def speed(name, dtype, device, small):
    program = PROGRAMS[name]
    inputs = program.inputs(*((16, 64) if small else (16384, 4096)), dtype, device)
    fd = define(program, inputs)
    outputs = fd.execute(inputs)
    program.check(outputs, inputs)
    compiled = torch.compile(program.eager, dynamic=False, backend="eager" if small else "inductor")
    contenders = (
        partial(fd.execute, inputs),
        partial(program.eager, *inputs),
        partial(compiled, *inputs),
        inputs[0].clone,
    )
    ours, eager, inductor, copy = (milliseconds(contender, device) for contender in contenders)
    torch.compiler.reset()
    least_bytes = sum(tensor.nbytes for tensor in (*inputs, *outputs))
    share = (least_bytes / ours) / (2 * inputs[0].nbytes / copy)
    line = (
        f"{ours:.3f} ms, {share:.0%} of a copy's bandwidth; "
        f"eager {eager:.3f}, torch.compile {inductor:.3f}, copy {copy:.3f}"
    )
    assert small or (share >= SHARE_OF_COPY and ours <= inductor * NOISE), f"too slow: {line}"
    return line


def milliseconds(function, device):
    """The median over batches of calls, each queued without waiting. The first warms up."""
    calls, times = 20 if device.type == "cuda" else 1, []
    for _ in range(6):
        synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            function()
        synchronize(device)
        times.append((time.perf_counter() - start) / calls * 1e3)
    return statistics.median(times[1:])


def synchronize(device):
    if device.type == "cuda":
        torch.cuda.synchronize()
