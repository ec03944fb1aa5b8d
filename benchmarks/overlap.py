"""How much of a collective's time overlap hides, beside a matrix product.

    export RATE=800mbit SHARDFUSE_LINK_GBITS=0.8 RANKS_EACH=1
    benchmarks/hosts.sh torchrun benchmarks/overlap.py --balance
    mpirun -n 2 python benchmarks/overlap.py

The communication's time is that of the program with no overlap, less that of its product alone.
Every result is checked, and the contenders take turns. Each rank has one thread.
"""

import argparse
import functools
import statistics
import time

import torch
import torch.nn.functional as F

import shardfuse as sf

P = sf.P
# The specs of the rows, the weight and the result.
PATTERNS = {
    "all-gather + product": (P("tp"), P("tp"), P(None, "tp")),
    "product + reduce-scatter": (P(None, "tp"), P(None, "tp"), P("tp")),
    "product + all-reduce": (P(None, "tp"), P(None, "tp"), P()),
}
FORMS = (False, 4, 8, "ring", "auto")


def median_seconds(job, contenders, rounds):
    """A barrier ends each call, so that it takes as long as the slowest rank."""
    times = [[] for _ in contenders]
    for _ in range(rounds):
        for contender, measured in zip(contenders, times, strict=True):
            job.barrier()
            started = time.perf_counter()
            contender()
            job.barrier()
            measured.append(time.perf_counter() - started)
    return list(map(statistics.median, times))


def compare(job, pattern, options, share, forms):
    """Seconds for the product alone, then for each form."""
    mesh, (*specs, result) = sf.DeviceMesh(range(job.size()), ["tp"]), PATTERNS[pattern]
    other = share * job.size()
    columns, depth = (other, options.width) if specs[0] == P("tp") else (options.width, other)
    torch.manual_seed(0)
    wholes = torch.randn(options.rows, depth), torch.randn(columns, depth) / depth**0.5
    shards = [sf.shard(whole, mesh, spec) for whole, spec in zip(wholes, specs, strict=True)]
    own = wholes[0] if specs[0] == P("tp") else shards[0].local, shards[1].local
    contenders = [functools.partial(sf.compile(F.linear), *own)]
    contenders[0]()
    expected = sf.shard(F.linear(*wholes), mesh, result).local
    for form in forms:
        compiled = sf.compile(F.linear, out_specs=result, overlap=form)
        torch.testing.assert_close(compiled(*shards).local, expected, rtol=1e-5, atol=5e-5)
        contenders.append(functools.partial(compiled, *shards))
    return median_seconds(job, contenders, options.rounds)


def balanced_share(job, pattern, options):
    """The one whose product takes as long as the collective."""
    compute, plain = compare(job, pattern, options, options.share, [False])
    ratios = job.control.exchange(str((plain - compute) / compute), "comparing times")
    return max(round(options.share * float(ratios[0]) / 64), 1) * 64


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=8192)
    parser.add_argument("--width", type=int, default=2048, help="of the rows that travel")
    parser.add_argument("--share", type=int, default=1024, help="a rank's, of the other axis")
    parser.add_argument("--balance", action="store_true", help="scale the share to the link")
    parser.add_argument("--rounds", type=int, default=7)
    options, job = parser.parse_args(), sf.multidevice.Communicator.instance()
    torch.set_num_threads(1)
    say = functools.partial(print, flush=True) if job.rank() == 0 else lambda *_: None
    forms = "".join(f"{f'overlap={form}':>22}" for form in FORMS[1:])
    say(f"{'ms (hidden, speed-up)':26}{'compute':>9}{'comm.':>9}{forms}")
    for pattern in PATTERNS:
        share = balanced_share(job, pattern, options) if options.balance else options.share
        compute, plain, *overlapped = (
            1e3 * t for t in compare(job, pattern, options, share, FORMS)
        )
        moving = plain - compute
        cells = (f"{t:.0f} ({(plain - t) / moving:.0%}, {plain / t:.2f})" for t in overlapped)
        say(f"{pattern:26}{compute:9.0f}{moving:9.0f}{''.join(f'{c:>22}' for c in cells)}")


if __name__ == "__main__":
    main()
