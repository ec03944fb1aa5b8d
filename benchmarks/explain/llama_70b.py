"""A Llama of 70 billion parameters, tensor parallel in groups of 8 and data parallel across them.

/usr/bin/time -v shardfuse explain -n 1024 benchmarks/explain/llama_70b.py
"""

import argparse

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import shardfuse as sf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--layers", type=int, default=80)
parser.add_argument("--tokens", type=int, default=4096)
options = parser.parse_args()

config = LlamaConfig(
    vocab_size=128_256,
    hidden_size=8192,
    intermediate_size=28_672,
    num_hidden_layers=options.layers,
    num_attention_heads=64,
    num_key_value_heads=8,
    use_cache=False,
)
with torch.device("meta"):
    model = LlamaForCausalLM(config).to(torch.bfloat16).eval()
print(f"{sum(parameter.numel() for parameter in model.parameters()) / 1e9:.1f} billion parameters")

job = sf.multidevice.Communicator.instance()
mesh = sf.DeviceMesh(torch.arange(job.size()).reshape(-1, 8), names=["dp", "tp"])
parallel = sf.parallelize(model, mesh, sf.plans.llama(config), in_specs=sf.P("dp"))
tokens = torch.zeros(mesh.axis_size("dp"), options.tokens, dtype=torch.int64, device="meta")
with torch.no_grad():
    parallel(sf.shard(tokens, mesh, sf.P("dp")))
