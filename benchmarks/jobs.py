"""Four kinds of model, each with its batch and the plans that people write for it by hand."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import nn

import shardfuse as sf
from shardfuse import P


class Job(NamedTuple):
    model: nn.Module
    args: tuple
    tensor_parallel: dict
    layers: str  # the name of its list of layers

    def by_hand(self, ranks):
        """By name: the mesh, the plan and the options."""
        mesh, rows = sf.DeviceMesh(range(ranks), ["tp"]), {"in_specs": P("tp")}
        matrices = [name for name, x in self.model.named_parameters() if x.ndim > 1 and len(x) > 1]
        fsdp, again = (
            dict.fromkeys(matrices, P("tp", stored="tp")),
            {"recompute": f"{self.layers}.*"},
        )
        return {
            "data parallel": (mesh, {}, rows),
            "FSDP": (mesh, fsdp, rows),
            "FSDP, recomputed": (mesh, fsdp, rows | again),
            "tensor parallel": (mesh, self.tensor_parallel, {}),
            "tensor parallel, recomputed": (mesh, self.tensor_parallel, again),
            "pipeline": (mesh, self._stages(ranks), {"microbatches": 2 * ranks}),
        }

    def _stages(self, ranks):
        stages = [sf.DeviceMesh([rank]) for rank in range(ranks)]
        count, plan, stage = len(self.model.get_submodule(self.layers)), {}, 0
        for name, _ in self.model.named_parameters():
            if name.startswith(f"{self.layers}."):
                stage = int(name.removeprefix(f"{self.layers}.").split(".")[0]) * ranks // count
            plan[name] = P(), stages[stage]
        return plan


class Loss(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, inputs, labels):
        return self.inner(inputs, labels=labels).loss


class Mlp(nn.Module):
    def __init__(self, width, layers):
        super().__init__()
        pairs = ((nn.Linear(width, width), nn.GELU()) for _ in range(layers))
        self.layers = nn.Sequential(*(each for pair in pairs for each in pair))

    def forward(self, inputs, targets):
        return F.mse_loss(self.layers(inputs), targets)


def _decoder(kind, width, layers, rows, length, **more):
    config = kind.config_class(
        vocab_size=8 * width, hidden_size=width, num_hidden_layers=layers, use_cache=False,
        num_attention_heads=max(width // 64, 2), num_key_value_heads=2, **more,
    )  # fmt: skip
    model, tokens = kind(config), torch.randint(config.vocab_size, (rows, length))
    plan = sf.plans.tensor_parallel(model, vocabulary=True)
    plan = {f"inner.{name}": spec for name, spec in plan.items()}
    return Job(Loss(model), (tokens, tokens.clone()), plan, "inner.model.layers")


def llama(width=512, layers=4, rows=8, length=192):
    kind = transformers.LlamaForCausalLM
    return _decoder(kind, width, layers, rows, length, intermediate_size=3 * width)


def experts(width=384, layers=2, rows=8, length=192):
    more = {"intermediate_size": 2 * width, "num_local_experts": 8, "num_experts_per_tok": 2}
    return _decoder(transformers.MixtralForCausalLM, width, layers, rows, length, **more)


def vit(width=384, layers=4, rows=16, length=96):
    config = transformers.ViTConfig(
        hidden_size=width, intermediate_size=4 * width, num_hidden_layers=layers, num_labels=100,
        num_attention_heads=max(width // 64, 2), image_size=length, patch_size=8,
    )  # fmt: skip
    model = Loss(transformers.ViTForImageClassification(config))
    plan = {"*.[qkv]_proj.*": P("tp"), "*.fc1.*": P("tp")}
    plan |= dict.fromkeys(["*.o_proj.weight", "*.fc2.weight"], P(None, "tp"))
    given = torch.randn(rows, 3, length, length), torch.randint(100, [rows])
    return Job(model, given, plan, "inner.vit.layers")


def mlp(width=2048, layers=6, rows=256, length=None):
    plan = {f"layers.{2 * n}.*": P("tp") for n in range(0, layers, 2)}
    plan |= {f"layers.{2 * n}.weight": P(None, "tp") for n in range(1, layers, 2)}
    return Job(Mlp(width, layers), tuple(torch.randn(2, rows, width)), plan, "layers")


JOBS = {make.__name__: make for make in (llama, vit, experts, mlp)}
