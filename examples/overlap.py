"""A sequence-parallel MLP whose all-gather and reduce-scatter run while its products do.

mpirun -n 4 python examples/overlap.py
"""

import torch
import torch.nn.functional as F

import shardfuse as sf


def mlp(x, up, down):
    return x + F.linear(F.gelu(F.linear(x, up)), down)


job = sf.multidevice.Communicator.instance()
mesh = sf.DeviceMesh(range(job.size()), names=["tp"])
torch.manual_seed(0)
wholes = [torch.randn(shape).to(job.device()) / 8 for shape in ([250, 64], [256, 64], [64, 256])]
specs = [sf.P("tp", None), sf.P("tp", None), sf.P(None, "tp")]
shards = [sf.shard(whole, mesh, spec) for whole, spec in zip(wholes, specs, strict=True)]

for overlap in (2, "ring"):
    compiled = sf.compile(mlp, overlap=overlap)
    torch.testing.assert_close(compiled(*shards).full(), mlp(*wholes))
    if job.rank() == 0:
        print(f"overlap={overlap!r} matches one device. {compiled.explain(*shards)}\n")
