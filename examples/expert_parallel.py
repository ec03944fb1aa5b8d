"""Expert parallelism: tokens and experts are both sharded, and each token visits its two experts.

mpirun -n 4 python examples/expert_parallel.py
"""

import torch
import torch.nn.functional as F
from torch import nn
from training import train_beside

import shardfuse as sf


class Mixture(nn.Module):
    def __init__(self, width=32, experts=8, k=2):
        super().__init__()
        self.router, self.k = nn.Linear(width, experts), k
        self.up = nn.Parameter(torch.randn(experts, width, 2 * width) / width)
        self.down = nn.Parameter(torch.randn(experts, 2 * width, width) / width)

    def forward(self, x, y):
        weights, chosen = self.router(x).softmax(-1).topk(self.k)
        experts, order = chosen.flatten().sort(stable=True)
        ends = (experts[:, None] <= torch.arange(len(self.up), device=x.device)).sum(0).int()
        tokens = order // self.k
        hidden = F.gelu(F.grouped_mm(x[tokens], self.up, offs=ends))
        results = F.grouped_mm(hidden, self.down, offs=ends) * weights.flatten()[order, None]
        return F.mse_loss(x.index_add(0, tokens, results), y)


job = sf.multidevice.Communicator.instance()
mesh = sf.DeviceMesh(range(job.size()), names=["ep"])
torch.manual_seed(0)
model = Mixture().to(job.device())
model.router.bias.data[:3] = torch.tensor([-99, -99, 1])  # two experts are idle, and one is busy

parallel = sf.parallelize(model, mesh, {"up": sf.P("ep"), "down": sf.P("ep")}, in_specs=sf.P("ep"))

batches = torch.randn(3, 2, 50, 32).to(job.device())
train_beside(model, parallel, batches)
if job.rank() == 0:
    print(parallel.explain(*batches[0]))
