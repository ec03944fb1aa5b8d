"""Trains a small GPT with data and tensor parallelism, and checks its losses against one process.

torchrun --nproc-per-node 4 examples/train.py --checkpoint run             # a 2 x 2 mesh
torchrun --nproc-per-node 2 examples/train.py --checkpoint run --steps 30  # resumes
"""

import argparse
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import shardfuse as sf
from shardfuse import P, Split

VOCABULARY, LENGTH, BATCH, WIDTH, HEAD, LAYERS = 96, 32, 8, 64, 16, 2
TOLERANCE = 1e-3

PLAN = {
    "embedding.weight": P("tp"),  # the head is tied to it, so the loss sees a sharded vocabulary
    "*.qkv.*": P(Split("tp", parts=3, block=HEAD)),
    "*.out.weight": P(None, Split("tp", block=HEAD)),
    "*.up.*": P("tp"),
    "*.down.weight": P(None, "tp"),
}


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.qkv(self.first_norm(x)).chunk(3, -1)
        heads = (part.unflatten(-1, (-1, HEAD)).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second_norm(x))))


class Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.zeros(LENGTH, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = nn.init.normal_(self.embedding.weight, std=0.05)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits = self.head(self.blocks(self.embedding(tokens[:, :-1]) + self.positions))
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def batch(step: int) -> torch.Tensor:
    """Each row counts upwards from somewhere, in ones or twos."""
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(VOCABULARY, (BATCH, 1), generator=generator)
    return (starts + (1 + starts % 2) * torch.arange(LENGTH + 1)) % VOCABULARY


def train(model: nn.Module, optimizer: torch.optim.Optimizer, steps: range) -> list[float]:
    losses, device = [], next(model.parameters()).device
    for step in steps:
        optimizer.zero_grad()
        loss = model(batch(step).to(device))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=3e-3)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20, help="the step to stop at")
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from and save to")
    options = parser.parse_args()

    job = sf.multidevice.Communicator.instance()
    ranks = torch.arange(job.size()).reshape(-1, 1 if job.size() % 2 else 2)
    torch.manual_seed(0)
    alone = Gpt().to(job.device())
    model = sf.parallelize(alone, sf.DeviceMesh(ranks, ["dp", "tp"]), PLAN, in_specs=P("dp"))
    optimizer = adamw(model)

    if options.checkpoint and sf.has_checkpoint(options.checkpoint):
        sf.load_checkpoint(options.checkpoint, model, optimizer)
    steps = range(int(optimizer.state[model.positions].get("step", 0)), options.steps)
    losses = train(model, optimizer, steps)
    if options.checkpoint:
        sf.save_checkpoint(options.checkpoint, model, optimizer)

    if job.rank() != 0:
        return 0
    expected = train(alone, adamw(alone), range(options.steps))[steps.start :]
    gaps = [abs(loss - wanted) for loss, wanted in zip(losses, expected, strict=True)]
    for step, loss, gap in zip(steps, losses, gaps, strict=True):
        print(f"step {step + 1:3}  loss {loss:.4f}  ({gap:.1e} from one process's)")
    return 0 if all(gap <= TOLERANCE for gap in gaps) else 1


if __name__ == "__main__":
    sys.exit(main())
