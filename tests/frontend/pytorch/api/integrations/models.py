"""A tiny Llama, and the ways to parallelize it."""

import torch
import transformers

import shardfuse as sf
from shardfuse import P
from shardfuse.multidevice import Communicator

VOCABULARY = 32


def llama(**options):
    """With the same weights at every call."""
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 24}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **counts, eos_token_id=None, **options)
    model, generator = transformers.LlamaForCausalLM(config), torch.Generator().manual_seed(0)
    with torch.no_grad():
        for x in model.parameters():
            x.copy_(torch.randn(x.shape, generator=generator) / 5 + (x.ndim == 1))
    return model


def parallelized(model, how):
    """`dp_tp` and `tp_dp` name the axes of a mesh of four ranks. The second has some FSDP."""
    job = Communicator.instance()
    if how == "tp":
        plan = sf.plans.llama(model.config, vocabulary=True)
        return sf.parallelize(model, sf.DeviceMesh(range(job.size()), ["tp"]), plan)
    if how in ("dp", "fsdp"):
        mesh = sf.DeviceMesh(range(job.size()), ["dp"])
        plan = {"*.weight": P("dp", stored="dp")} if how == "fsdp" else {}
    else:
        mesh, plan = sf.DeviceMesh([[0, 1], [2, 3]], how.split("_")), sf.plans.llama(model.config)
        if how == "tp_dp":
            plan["*lm_head.weight"] = P("dp", stored="dp")
    return sf.parallelize(model, mesh, plan, data_parallel="dp")


def replica(how):
    """This rank's, and how many there are."""
    job = Communicator.instance()
    numbers = {"tp": 0, "dp_tp": job.rank() // 2, "tp_dp": job.rank() % 2}
    return numbers.get(how, job.rank()), 1 if how == "tp" else 2 if how in numbers else job.size()


def tokens(seed, *shape):
    return torch.randint(VOCABULARY, shape, generator=torch.Generator().manual_seed(seed))
