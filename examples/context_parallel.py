"""Context parallelism: the sequence is sharded, so keys and values go round a ring.

mpirun -n 4 python examples/context_parallel.py
"""

import torch
import torch.nn.functional as F
from torch import nn
from training import train_beside

import shardfuse as sf


class Attention(nn.Module):
    def __init__(self, width=32, heads=4):
        super().__init__()
        self.qkv, self.out, self.heads = nn.Linear(width, 3 * width), nn.Linear(width, width), heads

    def forward(self, x, y):
        heads = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads.unbind(), is_causal=True)
        return F.mse_loss(x + self.out(mixed.transpose(1, 2).flatten(2)), y)


job = sf.multidevice.Communicator.instance()
mesh = sf.DeviceMesh(range(job.size()), names=["cp"])
torch.manual_seed(0)
model = Attention().to(job.device())

parallel = sf.parallelize(model, mesh, {}, in_specs=sf.P(None, "cp"))

batches = torch.randn(3, 2, 3, 101, 32).to(job.device())
train_beside(model, parallel, batches)
if job.rank() == 0:
    print(parallel.explain(*batches[0]))
