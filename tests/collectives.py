"""For each collective, a program that needs exactly it. The simulator and real ranks run them."""

import torch

from shardfuse import DeviceMesh, FusionDefinition
from tests.programs import Program, shard


def program(data, source, target, reduce=None):
    """`source` and `target` are (ranks, axis for each mesh dimension)."""
    with FusionDefinition() as fd:
        x = fd.from_pytorch(data, static_sizes=True)
        y = fd.ops.set(x) if reduce is None else getattr(fd.ops, reduce)(x, [0])
        fd.add_output(y)
        shard(x, DeviceMesh(source[0]), *source[1:])
        shard(y, DeviceMesh(target[0]), *target[1:])
    return Program(fd, [data])


def collective_program(kind, ranks, data):
    """The axes of a reduction's result are numbered with its reduced one, 0."""
    everyone, last = list(range(ranks)), [ranks - 1]
    return program(
        data,
        *{
            "all_reduce": ((everyone, 0), (everyone,), "sum"),
            "reduce_scatter": ((everyone, 0), (everyone, 1), "sum"),
            "reduce": ((everyone, 0), (last,), "sum"),
            "all_gather": ((everyone, 1), (everyone,)),
            "all_to_all": ((everyone, 0), (everyone, 1)),
            "broadcast": ((last,), (everyone,)),
            "gather": ((everyone, 0), (last,)),
            "scatter": ((last,), (everyone, 1)),
            "send_recv": ((everyone, 0), (everyone[1:] + everyone[:1], 0)),
        }[kind],
    )


def numbered(shape, dtype=torch.float32):
    return (torch.arange(torch.Size(shape).numel()) % 61).reshape(shape).to(dtype)


# Even; uneven; with empty shards on 4 ranks; with no elements at all.
SHAPES = [(8, 12), (5, 7), (2, 3), (4, 0)]
