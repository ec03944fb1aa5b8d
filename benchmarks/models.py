"""What a user of `parallelize` waits for: loading, and the first result.

mpirun -n 4 python benchmarks/models.py load
SHARDFUSE_CACHE_DIR=$(mktemp -d) mpirun -n 2 python benchmarks/models.py first
"""

import argparse
import re
import time
from pathlib import Path

STARTED = time.perf_counter()

import torch  # noqa: E402
import transformers  # noqa: E402

import shardfuse as sf  # noqa: E402

job = sf.multidevice.Communicator.instance()
mesh = sf.DeviceMesh(range(job.size()), ["tp"])
PROMPT = torch.arange(100, 116)[None].to(job.device())


def ready_plan(config: transformers.PretrainedConfig) -> dict[str, sf.P]:
    return getattr(sf.plans, config.model_type)(config, vocabulary=True)


def pretrained(name: str) -> torch.nn.Module:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model.to(job.device())


def resident_bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def load(name: str) -> None:
    """The rise of the peak resident memory, from before the model is built until it is loaded."""
    config = transformers.AutoConfig.from_pretrained(name)
    path = transformers.utils.cached_file(name, "model.safetensors")
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]  # imports the model's code
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
    before = resident_bytes("VmRSS")
    with sf.meta_parameters():
        empty = kind(config)
    parallel = sf.parallelize(empty, mesh, ready_plan(config))
    sf.load_safetensors(parallel, path)
    peak = resident_bytes("VmHWM") - before
    share = sum(parameter.local.nbytes for parameter in parallel.parameters())
    with torch.no_grad():
        gap = (parallel.eval()(PROMPT).logits - pretrained(name)(PROMPT).logits).abs().max()
    print(
        f"rank {job.rank()}: share {share / 2**20:.0f} MiB, peak {peak / 2**20:.0f} MiB, "
        f"{peak / share:.2f} times; logits within {gap:.1e}\n",
        end="",
    )


def first(name: str) -> None:
    model = pretrained(name)
    loaded = time.perf_counter()
    with torch.no_grad():
        sf.parallelize(model, mesh, ready_plan(model.config))(PROMPT)
    if job.rank() == 0:
        print(
            f"imports and loading {loaded - STARTED:.1f} s, "
            f"then {time.perf_counter() - loaded:.1f} s to the first result"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measure", choices=["load", "first"])
    parser.add_argument("--model", default="openai-community/gpt2")
    options = parser.parse_args()
    {"load": load, "first": first}[options.measure](options.model)
