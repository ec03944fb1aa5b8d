"""How well pipelines and rings keep their ranks at work, on simulated ranks.

    python benchmarks/schedules.py

No clock is read. Each rank's host program is played through, with a product taking as long as its
multiplications, and a collective ending when all of its team have posted it. So this judges the
order of the work, and says nothing of a machine.
"""

import math
import sys
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
import torch.nn.functional as F

import shardfuse as sf
from shardfuse.ir.extent import evaluate, evaluate_all
from shardfuse.multidevice.host.host_ir import Drain, Post, Wait, unrolled
from shardfuse.multidevice.simulator import simulate
from shardfuse.runtime.scheduling.steps import LibraryCall

WIDTH = 16


def multiplications(call, sizes):
    """Of a matrix product, or of the pairs that a block of attention sees."""
    if not call.name.startswith(("linear", "matmul", "attention")):
        return 0
    first, *others = (evaluate_all(view.tensor.extents, sizes) for view in call.inputs)
    if call.name in ("linear", "matmul"):
        return math.prod(evaluate_all(call.outputs[0].tensor.extents, sizes)) * first[-1]
    queries, keys, attrs = first[-2], others[0][-2], call.expr.attrs
    diagonal = evaluate(attrs.diagonal, sizes) if attrs.causal else keys
    return sum(min(max(query + diagonal + 1, 0), keys) for query in range(queries))


def play(plans):
    """Returns the time at which the last rank ends, and each rank's work. Raises at a deadlock."""
    posted, clocks, work = defaultdict(dict), [0] * len(plans), [0] * len(plans)

    def run(rank, plan):
        """Yields whenever it has to wait for a post."""
        in_flight = {}
        for step, at in unrolled(plan._program.steps):
            if isinstance(step, LibraryCall):
                work[rank] += (count := multiplications(step, {**plan._sizes, **at}))
                clocks[rank] += count
            elif isinstance(step, Post) and not step.communication.is_idle(at):
                own = step.communication
                in_flight[own.expr.number, *at.values()] = own.team
                posted[own.team, own.expr.number, *at.values()][rank] = clocks[rank]
            elif isinstance(step, Wait | Drain):
                number = step.post.communication.expr.number
                is_one = isinstance(step, Wait)
                for key in [x for x in in_flight if x[0] == number]:
                    if not is_one or key[1:] == tuple(at.values()):
                        times = posted[(team := in_flight.pop(key)), *key]
                        while len(times) < len(team):
                            yield
                        clocks[rank] = max(clocks[rank], *times.values())

    running = dict(enumerate(map(run, range(len(plans)), plans)))
    while running:
        before = len(running), sum(map(len, posted.values()))
        running = {rank: own for rank, own in running.items() if next(own, True) is None}
        if before == (len(running), sum(map(len, posted.values()))):
            raise RuntimeError(f"ranks {list(running)} wait for one another")
    return max(clocks), work


def chain(x, *weights):
    for weight in weights:
        x = F.linear(x, weight).tanh()
    return x.square().mean()


def pipeline_plan(ranks, microbatches, turns=1, schedule="1f1b"):
    """Each rank has `turns` stages of one layer. The input has a gradient, so all do the same."""
    stages = [sf.DeviceMesh([rank]) for rank in range(ranks)] * turns
    weights = [sf.shard(torch.ones(WIDTH, WIDTH), stage, sf.P()) for stage in stages]
    x = sf.shard(torch.ones(2 * microbatches, WIDTH), stages[0], sf.P())
    step = sf.compile(chain, microbatches=microbatches, schedule=schedule)
    return step.explain(*(tensor.requires_grad_() for tensor in (x, *weights)))


def pipeline_plans(ranks, microbatches, **options):
    return simulate(ranks, lambda job: pipeline_plan(ranks, microbatches, **options))


def idle_share(plans):
    end, work = play(plans)
    return 1 - sum(work) / len(work) / end


def ring_plans(ranks, length, dropout=0.0):
    """Of causal attention: each rank's forward, and each rank's backward."""

    def explain(job):
        mesh, spec = sf.DeviceMesh(range(ranks), ["cp"]), sf.P(None, None, "cp")
        heads = [sf.shard(torch.ones(1, 2, length, WIDTH), mesh, spec) for _ in range(3)]
        attend = sf.compile(F.scaled_dot_product_attention)
        plan = attend.explain(*(x.requires_grad_() for x in heads), None, dropout, is_causal=True)
        return plan, plan.backward

    return list(zip(*simulate(ranks, explain), strict=True))


def imbalance(plans):
    """The busiest rank's work, over the mean."""
    _, work = play(plans)
    return max(work) * len(work) / sum(work)


def formulas(stages, microbatches):
    """By schedule: its options, and its idle share where F, B and W take equally long."""
    filling = stages - 1
    return {
        "one forward, one backward": ({}, filling / (microbatches + filling)),
        "interleaved, 2 stages a rank": ({"turns": 2}, filling / (2 * microbatches + filling)),
        "zero bubble": ({"schedule": "zero_bubble"}, filling / (3 * microbatches + filling)),
    }


def main():
    print(f"{'4 ranks, 8 microbatches':32}{'idle':>7}{'formula':>9}")
    for name, (options, formula) in formulas(4, 8).items():
        print(f"{name:32}{idle_share(pipeline_plans(4, 8, **options)):7.3f}{formula:9.3f}")
    forward, backward = map(imbalance, ring_plans(8, 1024))
    print(f"A causal ring of 8: the busiest rank does {forward:.3f} of the mean work forward,")
    print(f"and {backward:.3f} backward.")


if __name__ == "__main__":
    main()
