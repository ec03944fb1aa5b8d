"""Fully sharded data parallelism: parameters, gradients and optimizer state are all in shards.

mpirun -n 4 python examples/fsdp.py
"""

import torch
from training import Regressor, train_beside

import shardfuse as sf

job = sf.multidevice.Communicator.instance()
mesh = sf.DeviceMesh(range(job.size()), names=["dp"])
torch.manual_seed(0)
model = Regressor(layers=2).to(job.device())

parallel = sf.parallelize(model, mesh, {"*": sf.P("dp", stored="dp")}, in_specs=sf.P("dp"))

batches = torch.randn(3, 2, 22, 32).to(job.device())
train_beside(model, parallel, batches)
if job.rank() == 0:
    print(parallel.explain(*batches[0]))
