"""One step of training on simulated ranks, against one device's."""

import copy

import torch

from shardfuse.multidevice.simulator import simulate


def trained(ranks, model, batch, parallelize, loss_of=lambda result: result):
    """Checks a step's loss, gradients and new weights. Returns each rank's forward and backward."""
    alone = copy.deepcopy(model)

    def step(module):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
        (loss := loss_of(module(**batch) if isinstance(batch, dict) else module(*batch))).backward()
        optimizer.step()
        return loss

    expected = step(alone)

    def run(job):
        torch.testing.assert_close(loss := step(parallel := parallelize(model)), expected)
        for own, whole in zip(parallel.parameters(), alone.parameters(), strict=True):
            torch.testing.assert_close([own.grad.full(), own.detach().full()], [whole.grad, whole])
        plan = parallel.explain(**batch) if isinstance(batch, dict) else parallel.explain(*batch)
        return plan, loss

    return simulate(ranks, run)
