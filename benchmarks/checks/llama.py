"""The real jobs: transformers' Llama in bfloat16, with random weights, decoding and training.

Several ranks are not timed, as they may share a GPU.
"""

import copy
import time
from functools import partial

import torch

import shardfuse as sf
from benchmarks.checks import Unavailable, whole_job
from benchmarks.checks.comparing import assert_as_exact_as_eager, whole
from benchmarks.checks.observing import (
    beside_torch_compile,
    compile_backend,
    counting_replays,
    milliseconds,
    synchronize,
)

_FIELDS = ("num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size")
_FIELDS += ("num_attention_heads", "num_key_value_heads")
SIZES = {"cuda": (8, 2048, 8192, 32768, 32, 8), "cpu": (1, 64, 128, 256, 4, 2)}


def _transformers():
    """Only these checks need it, and it takes seconds to import."""
    try:
        import transformers
    except ImportError as error:
        raise Unavailable(f"it needs transformers: {error}") from error
    return transformers


def _models(device, **options):
    """In bfloat16; a float32 copy of that; and a tensor-parallel one."""
    transformers, sizes = _transformers(), dict(zip(_FIELDS, SIZES[device.type], strict=True))
    # Large enough weights for attention to bear on the logits.
    config = transformers.LlamaConfig(**sizes, initializer_range=sizes["hidden_size"] ** -0.5)
    torch.manual_seed(0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    plan = sf.plans.llama(config, "x", vocabulary=True)
    parallel = sf.parallelize(model, whole_job(), plan, **options)
    return model, copy.deepcopy(model).float(), parallel


def _tokens(model, *shape):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(1, model.config.vocab_size, shape, generator=generator).to(model.device)


def _generate(model, prompt, count, **options):
    greedy = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    mask = torch.ones_like(prompt)
    return model.generate(prompt, attention_mask=mask, max_new_tokens=count, **greedy, **options)


def _milliseconds_a_token(model, prompt, count, **options):
    """From the second token on, with a cache longer than any that the warm-up had."""
    _generate(model, prompt, count, **options)
    longer, times = prompt.repeat(1, 1 + -(-count // prompt.shape[1])), []

    def clock(_, scores):
        synchronize(prompt.device)
        times.append(time.perf_counter())
        return scores

    if "compile_config" in options:  # a static cache of another size would be compiled again
        _generate(model, longer, count, **options)
    _generate(model, longer, count, logits_processor=[clock], **options)
    return (times[-1] - times[1]) / (len(times) - 2) * 1e3


def _compile_options(device, is_graphed):
    mode = "reduce-overhead" if is_graphed and device.type == "cuda" else "default"
    return {"backend": compile_backend(device), "mode": mode}


def decode(device, is_graphed=False):
    """Random weights leave near ties, so eager is fed our tokens, and the logits are compared."""
    length, count = (128, 100) if device.type == "cuda" else (8, 8)
    with counting_replays() as replays, torch.no_grad():
        model, wide, parallel = (x.eval() for x in _models(device, cuda_graph=is_graphed))
        prompt = _tokens(model, 1, length)
        made = _generate(parallel, prompt, count, output_logits=True, return_dict_in_generate=True)
        replayed, fed = len(replays), whole(made.sequences)[:, :-1]
        eager, exact = (x(fed).logits[:, length - 1 :].unbind(1) for x in (model, wide))
        steps = ({f"token {n}": x for n, x in enumerate(x)} for x in (made.logits, eager, exact))
        error = assert_as_exact_as_eager(*steps, torch.bfloat16)
        line = f"{count} tokens' logits within {error:.1e}, {replayed} replays"
        if is_graphed and device.type == "cuda":
            assert replayed >= count / 2, f"too few graphs were replayed: {line}"
        if whole_job().size > 1:
            return line
        ours, theirs = (_milliseconds_a_token(x, prompt, count) for x in (parallel, model))
    config = _transformers().CompileConfig(**_compile_options(device, is_graphed))
    config._compile_all_devices = True
    static = {"cache_implementation": "static", "compile_config": config}
    measure = partial(_milliseconds_a_token, model, prompt, count, **static)
    return beside_torch_compile(
        f"{line}; {ours:.2f} ms a token, eager {theirs:.2f}", measure, device
    )


def train(device, is_graphed=False):
    model, wide, parallel = (x.train() for x in _models(device, cuda_graph=is_graphed))
    is_timed = whole_job().size == 1
    tokens = _tokens(model, *((2 if is_timed else 1, 2048) if device.type == "cuda" else (2, 24)))

    def backward(module, tokens=tokens):
        loss = module(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        return loss

    def results(module):
        return {"the loss": backward(module)} | {n: x.grad for n, x in module.named_parameters()}

    def stepper(module):
        module.zero_grad()
        optimizer = torch.optim.AdamW(module.parameters(), lr=1e-3, fused=True)

        def step():
            loss = backward(module)
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return step

    with counting_replays() as replays:
        for shift in (1, 2, 3):  # so that the call that is checked is a warm one, on new data
            backward(parallel, tokens.roll(shift, 1))
            parallel.zero_grad()
        error = assert_as_exact_as_eager(*map(results, (parallel, model, wide)), torch.bfloat16)
    assert replays or not is_graphed or device.type == "cpu", "no graph was replayed"
    step = stepper(parallel)
    first, *_, last = (step().item() for _ in range(3))
    assert last < first, f"two steps on one batch took the loss from {first} to {last}"
    line = f"the loss and all gradients within {error:.1e}"
    if not is_timed:
        return line
    ours, theirs = (milliseconds(x, device, calls=3) for x in (step, stepper(model)))
    line += f"; {ours:.2f} ms a step of {tokens.numel()} tokens, eager {theirs:.2f}"
    compiled = torch.compile(model, dynamic=False, **_compile_options(device, is_graphed))
    return beside_torch_compile(line, partial(milliseconds, stepper(compiled), device, 3), device)
