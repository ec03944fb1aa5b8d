"""The checks of gpu_check.py. Each takes a device, and returns a line for the table or raises.

On the CPU they take small sizes, and hold nothing to a speed.
"""

import torch

import shardfuse as sf


class Unavailable(Exception):
    """The machine cannot do what a check needs, with or without shardfuse."""


class TooSlow(Exception):
    """The results were right."""


def whole_job():
    """A mesh whose one axis is `x`."""
    return sf.DeviceMesh(range(sf.multidevice.Communicator.instance().size()), ["x"])


def random_tensors(device, dtype, *shapes):
    """The same on every rank."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]
