"""A token decoded through `generate`, beside transformers and llama.cpp.

    python benchmarks/decoding.py [--model NAME] [--dtype float16] [--tokens 64]

Every contender has as many cores as there are ranks, and they take turns. llama.cpp takes part if
`llama-bench` is on PATH and the model is a Llama. It reads the same weights in the same type.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
import transformers

import shardfuse as sf
from benchmarks import turns

OURS, PROMPT = "shardfuse", 16


class Clock:
    """A streamer that notes when tokens arrive."""

    def __init__(self):
        self.times = []

    def put(self, tokens):
        self.times.append(time.perf_counter())

    def end(self):
        pass


def pretrained(options):
    dtype = getattr(torch, options.dtype)
    return transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)


def serve(options):
    job = sf.multidevice.Communicator.instance()
    model = pretrained(options).to(job.device())
    if options.contender == OURS:
        mesh = sf.DeviceMesh(range(job.size()), ["tp"])
        model = sf.parallelize(model, mesh, sf.plans.tensor_parallel(model, vocabulary=True))

    def decode(order):
        """Seconds a token, each token's score, and the tokens."""
        prompt, clock = torch.arange(PROMPT, device=job.device())[None] + int(order), Clock()
        made = model.generate(
            prompt, max_new_tokens=options.tokens + 1, do_sample=False, eos_token_id=None,
            pad_token_id=0, return_dict_in_generate=True, output_logits=True, streamer=clock,
        )  # fmt: skip
        seconds = (clock.times[-1] - clock.times[1]) / options.tokens  # the first is the prompt's
        best = [scores.max().item() for scores in made.logits]
        return seconds, best, made.sequences[0, PROMPT:].tolist()

    turns.serve(options.pipes, job.rank(), decode)


def write_gguf(model, path):
    """For timing alone: it has no tokenizer, and its heads keep transformers' order of rotation."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        weight = weight.detach() if weight.ndim > 1 else weight.detach().float()
        kind = gguf.GGMLQuantizationType.BF16 if weight.dtype is torch.bfloat16 else None
        array = (weight.view(torch.uint8) if kind else weight).numpy()
        writer.add_tensor(names.get_name(name, [".weight"]), array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp(stack, options):
    path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.gguf")
    write_gguf(pretrained(options), path)
    sizes = ["-t", options.ranks, "-p", 0, "-d", PROMPT, "-n", options.tokens, "-r", 1]
    command = list(map(str, ["llama-bench", "-m", path, *sizes, "-o", "json"]))
    return lambda order: [1 / json.loads(subprocess.check_output(command))[0]["avg_ts"]]


def check(ours, theirs, dtype):
    """Rounding may break a near tie between tokens. Up to there, the best scores must agree."""
    (_, scores, tokens), (_, expected, wanted) = ours, theirs
    pairs = enumerate(zip(tokens, wanted, strict=True), 1)
    count = next((n for n, (a, b) in pairs if a != b), len(tokens))
    tolerance = {"float32": 1e-4, "float16": 0.01, "bfloat16": 0.05}[dtype]
    torch.testing.assert_close(scores[:count], expected[:count], rtol=tolerance, atol=tolerance)


def compare(options):
    is_llama = transformers.AutoConfig.from_pretrained(options.model).model_type == "llama"
    with ExitStack() as stack:
        threads = {"OMP_NUM_THREADS": str(options.ranks)}
        jobs = {
            OURS: turns.start(stack, options.ranks, ["--contender", OURS]),
            "transformers": turns.start(stack, 1, ["--contender", "transformers"], **threads),
        }
        if is_llama and shutil.which("llama-bench"):
            jobs["llama.cpp"] = llama_cpp(stack, options)
        rounds = [[turn(100 + n) for turn in jobs.values()] for n in range(options.rounds + 1)]
    for ours, theirs, *_ in rounds:
        check(ours, theirs, options.dtype)
    times = [statistics.median(x[0] for x in own) for own in zip(*rounds[1:], strict=True)]
    for name, seconds in zip(jobs, times, strict=True):
        ratio = "" if name == OURS else f"   shardfuse has {seconds / times[0]:.2f} times its speed"
        print(f"{name:14}{seconds * 1e3:7.1f} ms a token{ratio}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    types = ["float32", "float16", "bfloat16"]
    parser.add_argument("--dtype", type=str.lower, choices=types, default=types[0])
    for name, default in {"tokens": 64, "ranks": 2, "rounds": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    parser.add_argument("--pipes", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    (serve if options.contender else compare)(options)


if __name__ == "__main__":
    main()
