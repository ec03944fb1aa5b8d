"""Generated CPU kernels beside eager PyTorch and a copy, on one core.

    python benchmarks/kernels.py [--rows 4096] [--columns 4096] [--dtype float32]

Contenders take turns, and each allocates its result. Exits non-zero if a result is wrong, or if a
generated kernel is slower than eager.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch

from benchmarks.programs import PROGRAMS, define

SHOWN = ("softmax", "layer_norm", "rms_norm", "bias_gelu", "bias_gelu_tanh")


def median_milliseconds(contenders, repeats):
    times = [[] for _ in contenders]
    for _ in range(repeats):
        for contender, measured in zip(contenders, times, strict=True):
            start = time.perf_counter()
            contender()
            measured.append(time.perf_counter() - start)
    return [statistics.median(measured) * 1e3 for measured in times]


def compare(name, shape, dtype, repeats):
    program = PROGRAMS[name]
    inputs = program.inputs(*shape, dtype, "cpu")
    fd = define(program, inputs)
    program.check(fd.execute(inputs), inputs)
    contenders = [lambda: fd.execute(inputs), lambda: program.eager(*inputs), inputs[0].clone]
    return median_milliseconds(contenders, repeats)


def main():
    parser = argparse.ArgumentParser(description="Time generated CPU kernels on one core.")
    parser.add_argument("--rows", type=int, default=4096)
    parser.add_argument("--columns", type=int, default=4096)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--repeats", type=int, default=21)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    shape = (arguments.rows, arguments.columns)
    print(f"{list(shape)} {arguments.dtype}, one thread, median ms of {arguments.repeats}")
    print(f"{'':16}{'shardfuse':>10}{'eager':>10}{'copy':>10}{'eager / shardfuse':>20}")
    slower = False
    for name in SHOWN:
        ours, eager, copy = compare(name, shape, getattr(torch, arguments.dtype), arguments.repeats)
        print(f"{name:16}{ours:10.2f}{eager:10.2f}{copy:10.2f}{eager / ours:20.2f}")
        slower |= ours > eager
    return int(slower)


if __name__ == "__main__":
    sys.exit(main())
