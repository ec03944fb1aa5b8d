"""GPT-2 as one tensor-parallel FusionDefinition, checked against transformers.

python examples/gpt2_fusion.py
mpirun -n 2 python examples/gpt2_fusion.py
torchrun --standalone --nproc-per-node 4 examples/gpt2_fusion.py --prompt "Once upon a time"
"""

import argparse
import math
import os
import sys

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors import safe_open

import shardfuse as sf
from shardfuse.multidevice import Communicator, shard_tensor

MODEL = "openai-community/gpt2"
TOLERANCE = 2e-3


def define_gpt2(config, shapes, mesh):
    """Returns the definition and its weights by name. Its first input is the tokens."""
    hidden, heads = config.n_embd, config.n_head
    head_size = hidden // heads
    weights = {}
    with sf.FusionDefinition() as fd:
        ops = fd.ops
        tokens = fd.define_tensor([-1, -1], dtype=sf.DataType.Int)
        batch, length = tokens.shape()

        def weight(name):
            weights[name] = fd.define_tensor(shapes[name])
            return weights[name]

        def layer_norm(x, name):
            variance, mean = ops.var_mean(x, [-1], correction=0, keepdim=True)
            scale = ops.rsqrt(ops.add(variance, config.layer_norm_epsilon))
            normed = ops.mul(ops.sub(x, mean), scale)
            return ops.add(ops.mul(normed, weight(f"{name}.weight")), weight(f"{name}.bias"))

        def project(x, name):
            return ops.add(ops.matmul(x, weight(f"{name}.weight")), weight(f"{name}.bias"))

        def gelu(x):
            inner = ops.mul(ops.add(x, ops.mul(ops.pow(x, 3), 0.044715)), math.sqrt(2 / math.pi))
            return ops.mul(ops.mul(x, 0.5), ops.add(ops.tanh(inner), 1.0))

        def attention(x, name):
            fused = project(x, f"{name}.c_attn")
            parts = (
                ops.slice(fused, [0, 0, start], [batch, length, start + hidden])
                for start in range(0, 3 * hidden, hidden)
            )
            query, key, value = (
                ops.permute(ops.reshape(part, [batch, length, heads, head_size]), [0, 2, 1, 3])
                for part in parts
            )
            attended = ops.sdpfa_fwd(query, key, value, is_causal=True)[0]
            merged = ops.reshape(ops.permute(attended, [0, 2, 1, 3]), [batch, length, hidden])
            return project(merged, f"{name}.c_proj")

        table = weight("wte.weight")
        positions = ops.embedding_fwd(ops.iota(length), weight("wpe.weight"))
        x = ops.add(ops.embedding_fwd(tokens, table), positions)
        for layer in (f"h.{number}" for number in range(config.n_layer)):
            x = ops.add(x, attention(layer_norm(x, f"{layer}.ln_1"), f"{layer}.attn"))
            wide = gelu(project(layer_norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc"))
            x = ops.add(x, project(wide, f"{layer}.mlp.c_proj"))
        fd.add_output(ops.linear(layer_norm(x, "ln_f"), table))

        # Up to here it is a single-device program. The rest makes it tensor parallel.
        for name, tensor in weights.items():
            tensor.set_device_mesh(mesh)
            last = tensor.ndim - 1
            if "c_attn" in name:  # query, key and value lie end to end; each is cut in whole heads
                tensor.outer_split(last, 3)
                shard(tensor, last + 1, mesh, block=head_size)
            elif "attn.c_proj.weight" in name:
                shard(tensor, 0, mesh, block=head_size)
            elif "c_fc" in name:
                shard(tensor, last, mesh)
            elif "mlp.c_proj.weight" in name:
                shard(tensor, 0, mesh)
    return fd, weights


def shard(tensor, axis, mesh, block=1):
    if block > 1:
        tensor.inner_split(axis, block)
    tensor.outer_split(axis, mesh.size).axis(axis).parallelize(sf.ParallelType.mesh_x)


def load_gpt2(mesh, device):
    """Returns the definition, and this rank's shard of each weight."""
    config = transformers.AutoConfig.from_pretrained(MODEL)
    with safe_open(hf_hub_download(MODEL, "model.safetensors"), "pt") as file:
        names = file.keys()
        shapes = {name: file.get_slice(name).get_shape() for name in names}
        fd, weights = define_gpt2(config, shapes, mesh)
        shards = {n: shard_tensor(file.get_tensor(n), tv).to(device) for n, tv in weights.items()}
    return fd, shards


def main():
    parser = argparse.ArgumentParser(description="Continue a prompt with tensor-parallel GPT-2.")
    parser.add_argument("--prompt", default="Alan Turing theorized that computers would one day")
    parser.add_argument("--new-tokens", type=int, default=12)
    arguments = parser.parse_args()

    communicator = Communicator.instance()
    device, ranks = communicator.device(), communicator.size()
    torch.set_num_threads(max(1, os.cpu_count() // communicator.local_size()))
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(arguments.prompt or tokenizer.bos_token, return_tensors="pt").input_ids
    if tokens.shape[1] + arguments.new_tokens > tokenizer.model_max_length:
        parser.error(f"GPT-2 reads at most {tokenizer.model_max_length} tokens; ask for fewer")
    fd, shards = load_gpt2(sf.DeviceMesh(range(ranks), names=["tp"]), device)

    def logits_for(tokens):
        return fd.execute([tokens.to(device), *shards.values()])[0].cpu()

    for _ in range(arguments.new_tokens):
        tokens = torch.cat([tokens, logits_for(tokens)[:, -1:].argmax(-1)], dim=1)
    logits = logits_for(tokens)
    if communicator.rank() != 0:
        return 0

    with torch.no_grad():
        expected = transformers.AutoModelForCausalLM.from_pretrained(MODEL)(tokens).logits
    error = (logits - expected).abs().max().item()
    plan = fd.explain([tokens.to(device), *shards.values()])
    all_reduces = sum(collective.kind == "all_reduce" for collective in plan.collectives)
    held = sum(shard.nbytes for name, shard in shards.items() if name.startswith("h."))
    print(tokenizer.decode(tokens[0]))
    print(f"\n{ranks} {device.type} rank(s); rank 0 holds {held / 2**20:.0f} MiB of the blocks")
    print(
        f"{len(plan.kernels)} kernels, {len(plan.library_calls)} library calls, "
        f"{len(plan.collectives)} collectives ({all_reduces} all-reduces)"
    )
    print(f"Largest error in the logits: {error:.1e} (allowed: {TOLERANCE:.0e})")
    return 0 if error <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
