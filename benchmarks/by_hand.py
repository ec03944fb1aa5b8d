"""The workloads as an expert writes them: local ops on the shards, and explicit collectives.

Each takes the collectives and a decorator for its local parts, and returns this rank's program.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F

from benchmarks import workloads


class Mpi:
    def __init__(self):
        from mpi4py import MPI

        self._mpi, self._world = MPI, MPI.COMM_WORLD
        self.rank, self.size = self._world.rank, self._world.size

    def all_reduce(self, x, op="SUM"):
        self._world.Allreduce(self._mpi.IN_PLACE, x.numpy(), getattr(self._mpi, op))
        return x

    def all_gather(self, x):
        whole = x.new_empty(self.size * len(x), *x.shape[1:])
        self._world.Allgather(x.numpy(), whole.numpy())
        return whole

    def reduce_scatter(self, x):
        own = x.new_empty(len(x) // self.size, *x.shape[1:])
        self._world.Reduce_scatter_block(x.numpy(), own.numpy())
        return own


class TorchDistributed:
    def __init__(self):
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def all_reduce(self, x, op="SUM"):
        dist.all_reduce(x, getattr(dist.ReduceOp, op))
        return x

    def all_gather(self, x):
        whole = x.new_empty(self.size * len(x), *x.shape[1:])
        dist.all_gather(list(whole.chunk(self.size)), x)
        return whole

    def reduce_scatter(self, x):
        own = x.new_empty(len(x) // self.size, *x.shape[1:])
        dist.reduce_scatter(own, list(x.chunk(self.size)))
        return own


def tp_mlp(team, local):
    @local
    def partial(x, up, up_bias, down):
        return F.linear(F.gelu(F.linear(x, up, up_bias), approximate="tanh"), down)

    @local
    def finish(x, total, bias, scale, shift):
        return F.layer_norm(x + total + bias, x.shape[-1:], scale, shift)

    def run(x, up, up_bias, down, *rest):
        return finish(x, team.all_reduce(partial(x, up, up_bias, down)), *rest)

    return run


def sp_block(team, local):
    norm = local(workloads.rms_norm)

    @local
    def attention(x, query, key, value, out):
        return F.linear(workloads.attend(x, query, key, value), out)

    @local
    def add_and_norm(x, branch, scale):
        return (total := x + branch), workloads.rms_norm(total, scale)

    @local
    def swiglu(x, gate, up, down):
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

    def run(x, first_scale, query, key, value, out, second_scale, *weights):
        branch = attention(team.all_gather(norm(x, first_scale)), query, key, value, out)
        x, normal = add_and_norm(x, team.reduce_scatter(branch), second_scale)
        return x + team.reduce_scatter(swiglu(team.all_gather(normal), *weights))

    return run


def vocab_xent(team, local):
    @local
    def statistics(logits, targets):
        places = targets - team.rank * logits.shape[1]
        is_own = (places >= 0) & (places < logits.shape[1])
        picked = logits.gather(1, places.where(is_own, 0)[:, None])[:, 0]
        return torch.stack([logits.logsumexp(1), picked.where(is_own, 0)])[None]

    @local
    def finish(parts):
        return (parts[:, 0].logsumexp(0) - parts[:, 1].sum(0)).mean()

    return lambda logits, targets: finish(team.all_gather(statistics(logits, targets)))


def adamw_clip(team, local):
    squares = local(lambda gradient: gradient.square().sum())

    @local
    def update(total, parameter, gradient, first, second):
        clip = (1.0 / (total.sqrt() + 1e-6)).clamp(max=1.0)
        return workloads.adamw(parameter, gradient * clip, first, second)

    return lambda *state: update(team.all_reduce(squares(state[1])), *state)


def sharded_layernorm(team, local):
    @local
    def statistics(x):
        return torch.stack([x.sum(1), x.square().sum(1)])

    @local
    def finish(totals, x, scale, shift):
        mean, squares = totals[..., None] / (team.size * x.shape[1])
        return (x - mean) * torch.rsqrt(squares - mean * mean + 1e-5) * scale + shift

    return lambda x, *rest: finish(team.all_reduce(statistics(x)), x, *rest)


def tiny(team, local):
    own = local(workloads.tiny)
    return lambda a, b: team.all_reduce(own(a, b))
