"""Pipeline parallelism: a stage on each rank, and microbatches one forward, one backward.

mpirun -n 4 python examples/pipeline.py
"""

import torch
from training import Regressor, train_beside

import shardfuse as sf

job = sf.multidevice.Communicator.instance()
mesh = sf.DeviceMesh(range(job.size()))
torch.manual_seed(0)
model = Regressor(layers=job.size()).to(job.device())

stages = {f"blocks.{rank}.*": (sf.P(), sf.DeviceMesh([rank])) for rank in mesh.ranks}
parallel = sf.parallelize(model, mesh, stages, microbatches=8)

train_beside(model, parallel, torch.randn(3, 2, 30, 32).to(job.device()))
