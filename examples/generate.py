"""Generates text with a tensor-parallel model from transformers, and checks the tokens.

    mpirun -n 2 python examples/generate.py [--model HuggingFaceTB/SmolLM2-135M-Instruct]

The model is unmodified, and so is its `generate`. Each rank keeps its own heads of the KV cache.
"""

import argparse
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardfuse as sf

PLANS = {"gpt2": sf.plans.gpt2, "llama": sf.plans.llama}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="openai-community/gpt2", help="a name or a folder")
    parser.add_argument("--prompt", default="The best way to share work between computers is")
    parser.add_argument("--tokens", type=int, default=20)
    options = parser.parse_args()

    job = sf.multidevice.Communicator.instance()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    if (family := model.config.model_type) not in PLANS:
        parser.error(
            f"there is no ready plan for {family}; add one to PLANS, as in shardfuse.plans"
        )
    mesh = sf.DeviceMesh(range(job.size()), names=["tp"])
    plan = PLANS[family](model.config, vocabulary=True)
    parallel = sf.parallelize(model.to(job.device()), mesh, plan)

    prompt = tokenizer(options.prompt, return_tensors="pt").to(job.device())
    greedy = {"max_new_tokens": options.tokens, "do_sample": False, "pad_token_id": 0}
    times = []
    parallel.register_forward_hook(lambda *_: times.append(time.perf_counter()))
    tokens = parallel.generate(**prompt, **greedy)

    if job.rank() != 0:
        return 0
    is_same = torch.equal(tokens, model.generate(**prompt, **greedy))
    print(tokenizer.decode(tokens[0]))
    if len(times) > 2:
        print(f"{(times[-1] - times[1]) / (len(times) - 2) * 1e3:.1f} ms a token after the second")
    print(
        "the same tokens as transformers" if is_same else "NOT the tokens that transformers gives"
    )
    return 0 if is_same else 1


if __name__ == "__main__":
    sys.exit(main())
