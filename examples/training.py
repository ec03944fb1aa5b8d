"""A small residual network, and a training loop that checks it against one device."""

import torch
import torch.nn.functional as F
from torch import nn

import shardfuse as sf


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Regressor(nn.Module):
    def __init__(self, layers, width=32):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))

    def forward(self, x, y):
        return F.mse_loss(self.blocks(x), y)


def train_beside(model, parallel, batches):
    """Raises unless each step's loss and gradients are those of `model`."""
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1, momentum=0.9) for m in (model, parallel)]
    for step, batch in enumerate(batches):
        expected, loss = model(*batch), parallel(*batch)
        expected.backward()
        loss.backward()
        torch.testing.assert_close(loss, expected)
        for whole, sharded in zip(model.parameters(), parallel.parameters(), strict=True):
            torch.testing.assert_close(sharded.grad.full(), whole.grad)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if sf.multidevice.Communicator.instance().rank() == 0:
            print(f"step {step}: the loss, {loss.item():.4f}, and all gradients match one device")
