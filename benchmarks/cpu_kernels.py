"""Generated CPU kernels beside eager PyTorch and a copy, on one core.

    python benchmarks/cpu_kernels.py [--rows 4096] [--columns 4096]

Contenders take turns. The copy is of float32, into memory that is reused, as shardfuse reuses its
results'. Exits non-zero if a result is wrong, or if a generated kernel is slower than eager.
"""

import argparse
import functools
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch

from benchmarks.programs import PROGRAMS, define
from shardfuse import FusionDefinition

SHOWN = ("softmax", "layer_norm", "rms_norm", "bias_gelu", "bias_gelu_tanh")
DTYPES = (torch.float32, torch.bfloat16)


def median_milliseconds(contenders, repeats):
    times = [[] for _ in contenders]
    for _ in range(repeats):
        for contender, measured in zip(contenders, times, strict=True):
            start = time.thread_time()
            contender()
            measured.append(time.thread_time() - start)
    return [statistics.median(measured) * 1e3 for measured in times]


def checked_call(program, shape, dtype):
    inputs = program.inputs(*shape, dtype, "cpu")
    fd = define(program, inputs)
    program.check(fd.execute(inputs), inputs)
    return lambda: fd.execute(inputs), inputs


def compare(program, shape, repeats):
    (single, inputs), (half, _) = (checked_call(program, shape, dtype) for dtype in DTYPES)
    copy = functools.partial(torch.zeros(shape).copy_, inputs[0])
    return median_milliseconds([single, half, lambda: program.eager(*inputs), copy], repeats)


def warm_call(repeats):
    """Microseconds for a one-kernel fusion and for one eager op, on the same tiny tensor."""
    x, calls = torch.ones(4, 4), range(1000)
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.neg(fd.from_pytorch(x)))
    fd.execute([x])

    def fused():
        for _ in calls:
            fd.execute([x])

    def eager():
        for _ in calls:
            torch.neg(x)

    return median_milliseconds([fused, eager], repeats)


def main():
    parser = argparse.ArgumentParser(description="Time generated CPU kernels on one core.")
    parser.add_argument("--rows", type=int, default=4096)
    parser.add_argument("--columns", type=int, default=4096)
    parser.add_argument("--repeats", type=int, default=21)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    shape = (arguments.rows, arguments.columns)
    print(f"{list(shape)}, one thread, median ms of {arguments.repeats}")
    headings = ("float32", "bfloat16", "eager", "copy", "/ copy")
    print(f"{'':16}{''.join(f'{heading:>10}' for heading in headings)}")
    slower = False
    for name in SHOWN:
        times = compare(PROGRAMS[name], shape, arguments.repeats)
        print(f"{name:16}{''.join(f'{ms:10.2f}' for ms in [*times, times[0] / times[-1]])}")
        slower |= times[0] > times[2]
    print("a warm call: {:.2f} us; one eager op: {:.2f} us".format(*warm_call(arguments.repeats)))
    return int(slower)


if __name__ == "__main__":
    sys.exit(main())
