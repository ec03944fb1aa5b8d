"""What sharding adds to a stock AdamW step with clipping, over many small tensors.

    mpirun -n 2 python benchmarks/optimizer.py [--tensors 291]

The plain tensors are as large as one rank's shards. The two take turns.
"""

import argparse
import statistics
import time

import torch

import shardfuse as sf


def stepper(parameters):
    optimizer = torch.optim.AdamW(parameters)
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)

    def seconds():
        sf.multidevice.Communicator.instance().barrier()
        started = time.perf_counter()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        return time.perf_counter() - started

    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tensors", type=int, default=291)
    parser.add_argument("--rounds", type=int, default=30)
    options, job = parser.parse_args(), sf.multidevice.Communicator.instance()
    torch.manual_seed(0)
    model = torch.nn.ParameterList(torch.randn(64, 64) for _ in range(options.tensors))
    mesh = sf.DeviceMesh(range(job.size()), ["x"])
    sharded = list(sf.parallelize(model, mesh, {"*": sf.P("x")}).parameters())
    plain = [torch.nn.Parameter(x.local.clone()) for x in sharded]
    steps = stepper(sharded), stepper(plain)
    rounds = [[step() for step in steps] for _ in range(options.rounds + 2)][2:]
    torch.testing.assert_close([x.local for x in sharded], plain, rtol=0, atol=1e-4)
    ours, theirs = (statistics.median(times) * 1e3 for times in zip(*rounds, strict=True))
    if job.rank() == 0:
        print(f"sharded {ours:.1f} ms, plain {theirs:.1f} ms: {ours / theirs:.2f} times")


if __name__ == "__main__":
    main()
