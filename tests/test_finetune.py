"""examples/finetune.py follows one plain process, whatever its ranks and however it is stopped."""

import argparse
import functools
import itertools
import os
import re
import signal

import psutil
import pytest
import torch
import transformers

from examples import finetune
from tests.launchers import LAUNCHERS, ROOT, launch, start, succeeded

STEPS, BATCH, LENGTH, RATE = 20, 8, 32, 1e-4
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = ROOT / "examples/lighthouse.txt"
PROMPT = torch.tensor([[5, 60, 70, 100, 40, 90]])


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("tiny"), transformers.ByT5Tokenizer()
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 32, "intermediate_size": 48}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 4, "tie_word_embeddings": True}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **counts)).save_pretrained(
        folder
    )
    tokenizer.save_pretrained(folder)
    return str(folder)


@functools.cache
def in_one_process(name, lora=None):
    """The losses, and the logits at the end, with whole batches and none of shardfuse."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    rows = finetune.rows_of(TEXT.read_text(), tokenizer, LENGTH)
    model = finetune.load_model(argparse.Namespace(model=name, lora=lora))
    model.activation_checkpointing_disable()
    (optimizer, scheduler), losses = finetune.optimizer_for(model, RATE), []
    for batch in itertools.islice(finetune.global_batches(len(rows), BATCH), STEPS):
        (loss := model(rows[batch].clamp(min=0), labels=rows[batch]).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    with torch.no_grad():
        return dict(enumerate(losses, 1)), model(PROMPT).logits


def command(name, output, *more):
    options = {"model": name, "output": output, "steps": STEPS, "batch": BATCH, "length": LENGTH}
    flags = (f"--{flag}={value}" for flag, value in options.items())
    return "examples/finetune.py", *flags, f"--lr={RATE}", "--dtype=Float32", *more


def assert_follows(expected, output, steps, tolerance=1e-3):
    losses = {int(n): float(x) for n, x in re.findall(r"^step (\d+)  loss (\S+)", output, re.M)}
    print(f"the largest gap is {max(abs(x - expected[n]) for n, x in losses.items()):.1e}")
    assert losses == pytest.approx({n: expected[n] for n in steps}, abs=tolerance)


def assert_exported(logits, output):
    with torch.no_grad():
        found = transformers.AutoModelForCausalLM.from_pretrained(output / "model")(PROMPT).logits
    print(f"the logits are off by {(found - logits).abs().max():.1e} of {logits.abs().max():.1f}")
    assert (found - logits).abs().max() < 1e-3 * logits.abs().max()
    assert transformers.AutoTokenizer.from_pretrained(output / "model")("lamp").input_ids


@pytest.mark.exhaustive
@pytest.mark.timeout(2400)
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_two_ranks_follow_one_process(launcher, tmp_path):
    job = launch(launcher, 2, *command(SMOL, tmp_path), timeout=1800)
    losses, logits = in_one_process(SMOL)
    assert_follows(losses, succeeded(job), range(1, STEPS + 1))
    assert losses[STEPS] < losses[1] / 2 and "tokens/s" in job.stderr
    assert "op by op" not in job.stderr
    assert_exported(logits, tmp_path)


@pytest.mark.exhaustive
@pytest.mark.timeout(2400)
def test_killed_and_resumed_on_four_ranks(tmp_path):
    with start("mpirun", 2, *command(SMOL, tmp_path)) as first:
        assert any(line.startswith("step 10 ") for line in first.stdout)
        for process in psutil.Process(first.pid).children(recursive=True)[::-1]:
            os.kill(process.pid, signal.SIGKILL)
        first.kill()
    resumed = launch("torchrun", 4, *command(SMOL, tmp_path), timeout=1800)
    losses, logits = in_one_process(SMOL)
    assert_follows(losses, succeeded(resumed), range(11, STEPS + 1))
    assert_exported(logits, tmp_path)


def test_adapters_on_a_tiny_model(tiny, tmp_path):
    job = launch("mpirun", 2, *command(tiny, tmp_path, "--lora=2"))
    losses, logits = in_one_process(tiny, lora=2)
    assert_follows(losses, succeeded(job), range(1, STEPS + 1), tolerance=2e-5)
    assert "op by op" not in job.stderr
    assert_exported(logits, tmp_path)


@pytest.mark.exhaustive
def test_bfloat16_and_another_run_in_its_folder(tiny, tmp_path):
    job = launch("torchrun", 2, *command(tiny, tmp_path, "--dtype=bfloat16"))
    assert_follows(in_one_process(tiny)[0], succeeded(job), range(1, STEPS + 1), tolerance=0.01)
    other = launch("python", 1, *command(tiny, tmp_path, "--length=16"))
    assert other.returncode and "a run with another length" in other.stderr


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        ("café".encode("latin-1"), "not UTF-8"),
        ("text".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_a_file_with_no_text_is_refused(tmp_path, contents, cause):
    if contents is not None:
        (tmp_path / "text").write_bytes(contents)
    with pytest.raises(SystemExit, match=cause):
        finetune.read_text(tmp_path / "text")


def test_every_token_is_a_target_once(tmp_path):
    tokenizer = transformers.ByT5Tokenizer()
    for count in range(1, 10):
        (tmp_path / "text").write_bytes(b"\xef\xbb\xbf" + b"a\r\n" * count)
        rows = finetune.rows_of(finetune.read_text(tmp_path / "text"), tokenizer, 4)
        tokens = [*tokenizer("a\n" * count).input_ids, tokenizer.eos_token_id]
        assert [x for x in rows[:, 1:].flatten().tolist() if x >= 0] == tokens[1:]
        assert rows[-1, 1] >= 0
