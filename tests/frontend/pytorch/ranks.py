"""Runs a test's body on simulated ranks, as a user's script runs on real ones."""

import functools
from collections import Counter

import torch

from shardfuse.multidevice.simulator import simulate


def on_ranks(count):
    def decorate(body):
        @functools.wraps(body)
        def test(*arguments, **named):
            simulate(count, lambda _: body(*arguments, **named))

        return test

    return decorate


def drawn(*shapes, dtype=torch.float64, seed=0):
    """The same on every rank. Simulated ranks share torch's own generator."""
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, dtype=dtype, generator=generator) for shape in shapes]


def kinds(plan):
    return Counter(collective.kind for collective in plan.collectives)


def captures(compiled):
    return compiled._functions.own().capture_count
