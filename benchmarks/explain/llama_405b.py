"""A training step of a Llama of 405 billion parameters, as 8 tensor x 16 pipeline x 64 FSDP.

/usr/bin/time -v shardfuse explain -n 8192 benchmarks/explain/llama_405b.py
"""

import argparse

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import shardfuse as sf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--layers", type=int, default=126)
parser.add_argument("--stages", type=int, default=16)
parser.add_argument("--microbatches", type=int, default=32)
parser.add_argument("--tokens", type=int, default=8192)
options = parser.parse_args()

config = LlamaConfig(
    vocab_size=128_256,
    hidden_size=16_384,
    intermediate_size=53_248,
    num_hidden_layers=options.layers,
    num_attention_heads=128,
    num_key_value_heads=8,
    use_cache=False,
)
with torch.device("meta"):
    model = LlamaForCausalLM(config).to(torch.bfloat16)
print(f"{sum(parameter.numel() for parameter in model.parameters()) / 1e9:.1f} billion parameters")

job = sf.multidevice.Communicator.instance()
ranks = torch.arange(job.size(), device="cpu").reshape(options.stages, -1, 8)
stages = [sf.DeviceMesh(own, names=["dp", "tp"]) for own in ranks]


def placement(name):
    """The first and the last stage have a layer less, for the embedding and the head."""
    if name.startswith("model.layers."):
        stage = stages[(int(name.split(".")[2]) + 1) * len(stages) // (options.layers + 2)]
    else:
        stage = stages[0 if "embed" in name else -1]
    if "norm" in name:
        return sf.P("dp", stored="dp"), stage
    by_columns = "o_proj" in name or "down_proj" in name
    return sf.P(*(("dp", "tp") if by_columns else ("tp", "dp")), stored="dp"), stage


class Loss(torch.nn.Module):
    """It keeps the logits to itself, or else they would be sent to every rank."""

    def __init__(self):
        super().__init__()
        self.llama = model

    def forward(self, tokens):
        return self.llama(input_ids=tokens, labels=tokens).loss


plan = {f"llama.{name}": placement(name) for name, _ in model.named_parameters()}
everyone = sf.DeviceMesh(ranks, names=["pp", "dp", "tp"])
parallel = sf.parallelize(
    Loss(), everyone, plan, in_specs=sf.P("dp"), microbatches=options.microbatches
)
rows = everyone.axis_size("dp") * options.microbatches
tokens = torch.zeros(rows, options.tokens, dtype=torch.int64, device="meta")
parallel(tokens).backward()
