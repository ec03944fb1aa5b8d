"""`shardfuse generate`: streams a language model's answer, from tensor-parallel ranks."""

import argparse
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import torch

from shardfuse import DeviceMesh, from_pretrained, plans
from shardfuse.commands import run
from shardfuse.errors import InputError, ShardfuseError
from shardfuse.launch.communicator import Communicator

DTYPES = ("float32", "bfloat16", "float16")


def main(given: argparse.Namespace, arguments: Sequence[str]) -> int:
    """It starts `-n` ranks, which run the same command. Under a launcher, it is one of them."""
    if find_spec("transformers") is None:
        raise ShardfuseError("generate needs transformers; install shardfuse[training]")
    job = Communicator.instance()
    if job.size() == 1 and given.n > 1:
        return run.main(given.n, ["-m", "shardfuse", *arguments], given.launcher)
    return _answer(given, job)


def _answer(given: argparse.Namespace, job: Communicator) -> int:
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(given.model)
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(given.model)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load {given.model}: {error}") from None
    inputs = _tokenized(tokenizer, given.prompt, given.is_raw).to(job.device())
    if not (length := inputs["input_ids"].numel()):
        raise InputError("the prompt is empty; give some text")
    room = getattr(config, "max_position_embeddings", None) or sys.maxsize
    if length >= room:
        raise InputError(f"the prompt has {length} tokens, and the model takes {room}; shorten it")
    model_class = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else None
    # Most CPUs only emulate the half types.
    dtype = given.dtype or ("float32" if job.device().type == "cpu" else None)
    model = from_pretrained(
        given.model,
        DeviceMesh(range(job.size()), ["tp"]),
        plans.tensor_parallel if job.size() > 1 else {},
        model_class=model_class,
        dtype=getattr(torch, dtype) if dtype else None,
    )
    sampling = {"temperature": given.temperature} if given.temperature else {}
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    torch.manual_seed(given.seed)  # every rank must draw the same tokens
    model.generate(
        **inputs,
        **sampling,
        do_sample=bool(sampling),
        num_beams=1,
        max_new_tokens=min(given.max_tokens, room - length),
        streamer=streamer if job.rank() == 0 else None,
    )
    return 0


def _tokenized(tokenizer: Any, prompt: str, is_raw: bool) -> Any:
    if is_raw or not tokenizer.chat_template:
        return tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
