"""Generated kernels: their values, their stream, their graph and their speed."""

from contextlib import nullcontext
from functools import partial

import torch

from benchmarks.checks import TooSlow
from benchmarks.checks.observing import compile_backend, milliseconds, synchronize
from benchmarks.programs import PROGRAMS, define
from benchmarks.schedulers import SCHEDULER_PROGRAMS
from shardfuse import DeviceMesh
from shardfuse.commands import demo

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# Empty, odd, kept in registers, in shared memory, and split over the grid.
SHAPES = [(0, 8), (37, 1025), (300, 1024), (20, 16384), (3, 20000), (2, 300_000), (70_000, 8)]
SHARE_OF_COPY = 0.85
NOISE = 1.03


def misaligned(tensor):
    return torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view(tensor.shape)


def values(name, device):
    program, runs = SCHEDULER_PROGRAMS[name], 0
    shapes = SHAPES if device.type == "cuda" else SHAPES[:3]
    for dtype in DTYPES:
        fd = define(program, program.inputs(2, 2, dtype, "meta"))
        cases = [program.inputs(*shape, dtype, device) for shape in shapes]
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


def speed(name, dtype, device):
    program, small = PROGRAMS[name], device.type == "cpu"
    inputs = program.inputs(*((16, 64) if small else (16384, 4096)), dtype, device)
    fd = define(program, inputs)
    outputs = fd.execute(inputs)
    program.check(outputs, inputs)
    compiled = torch.compile(program.eager, dynamic=False, backend=compile_backend(device))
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
    if not small and (share < SHARE_OF_COPY or ours > inductor * NOISE):
        raise TooSlow(line)
    return line
