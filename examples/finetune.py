"""Fine-tunes a language model on a text file, with FSDP and a batch for each rank.

    mpirun -n 2 python examples/finetune.py notes.txt --output run
    torchrun --nproc-per-node 4 examples/finetune.py notes.txt --output run --steps 40  # resumes

The result is run/model, which stock transformers loads.
"""

import argparse
import hashlib
import itertools
import sys
import time
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader
from tqdm import tqdm

import shardfuse as sf
from shardfuse import P

IGNORED = -100  # the label of padding
WARMUP_STEPS = 5


def parse_options() -> argparse.Namespace:
    def positive(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError("give 1 or more")
        return int(text)

    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add, own_text = parser.add_argument, Path(__file__).with_name("lighthouse.txt")
    add("text", nargs="?", type=Path, default=own_text, help="a UTF-8 text file")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    add("--output", type=Path, default=Path("finetuned"), help="the folder to save and resume in")
    add("--steps", type=positive, default=20, help="the step to stop at")
    add("--batch", type=positive, default=8, help="the rows of a step, over all ranks")
    add("--accumulate", type=positive, default=2, help="the backward passes of a step")
    add("--length", type=positive, default=64, help="the tokens of a row")
    add("--lr", type=float, default=1e-4, help="the learning rate")
    add("--lora", type=positive, metavar="RANK", help="train only adapters of this rank")
    add("--dtype", type=str.lower, choices=["bfloat16", "float32"], default="bfloat16")
    add("--save-every", type=positive, default=10, metavar="STEPS", help="between checkpoints")
    return parser.parse_args()


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}; name a text file")
    except UnicodeDecodeError as error:
        sys.exit(f"{path} is not UTF-8 text (see byte {error.start}); save it as UTF-8")
    if "\0" in text:
        sys.exit(f"{path} is not UTF-8 text, as it has zero bytes; save it as UTF-8")
    if not text.strip():
        sys.exit(f"{path} is empty; name a file that has text to train on")
    return text


def rows_of(text: str, tokenizer: Any, length: int) -> torch.Tensor:
    """Each row has one token more than `length`, which is also the first of the next row."""
    tokens = [*tokenizer(text, verbose=False).input_ids, tokenizer.eos_token_id]
    tokens += [IGNORED] * ((1 - len(tokens)) % length)
    return torch.tensor(tokens).unfold(0, length + 1, length)


def global_batches(rows: int, batch: int) -> Iterator[list[int]]:
    """The rows of each step. They do not depend on the number of ranks, so that may change."""
    generator = torch.Generator().manual_seed(0)
    epochs = (torch.randperm(rows, generator=generator).tolist() for _ in itertools.count())
    shuffled = itertools.chain.from_iterable(epochs)
    while True:
        yield list(itertools.islice(shuffled, batch))


def load_model(options: argparse.Namespace) -> Any:
    """Its weights stay in float32, and autocast computes in bfloat16."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model.activation_checkpointing_enable()
    if options.lora:
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(
            r=options.lora, lora_alpha=2 * options.lora, target_modules="all-linear"
        )
        model = get_peft_model(model, config)
    return model.train()


def optimizer_for(model: torch.nn.Module, rate: float) -> tuple[Any, Any]:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, rate, fused=True)
    warmup = torch.optim.lr_scheduler.LinearLR(optimizer, 1 / WARMUP_STEPS, 1, WARMUP_STEPS - 1)
    return optimizer, warmup


def backward(model: Any, rows: torch.Tensor, options: argparse.Namespace) -> tuple[float, int]:
    """Returns the mean loss of a token, and how many there are, over all ranks."""
    dist.all_reduce(tokens := (rows[:, 1:] != IGNORED).sum())
    total = torch.zeros((), device=rows.device)
    for number, part in enumerate(rows.tensor_split(options.accumulate), 1):
        targets = part[:, 1:].contiguous()
        with model.no_sync() if number < options.accumulate else nullcontext():
            with torch.autocast(rows.device.type, torch.bfloat16, options.dtype == "bfloat16"):
                loss = model(
                    input_ids=part[:, :-1].clamp(min=0),
                    labels=targets,
                    shift_labels=targets,
                    num_items_in_batch=tokens,
                    use_cache=False,
                ).loss
            # The ranks' gradients are averaged, but each loss is already a share of the mean.
            (loss * dist.get_world_size()).backward()
        total += loss.detach()
    dist.all_reduce(total)
    return total.item(), int(tokens)


def main() -> None:
    options = parse_options()
    text, job = read_text(options.text), sf.multidevice.Communicator.instance()
    if options.batch < (fewest := job.size() * options.accumulate):
        sys.exit(f"each pass of each rank needs a row; give --batch {fewest}, or --accumulate less")
    job.process_group()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    rows = rows_of(text, tokenizer, options.length)

    mesh, plan = sf.DeviceMesh(range(job.size()), ["dp"]), {"*.weight": P("dp", stored="dp")}
    model = sf.parallelize(load_model(options), mesh, plan, data_parallel="dp").to(job.device())
    optimizer, scheduler = optimizer_for(model, options.lr)

    checkpoint, done = options.output / "checkpoint", 0
    run = {name: getattr(options, name) for name in ("model", "batch", "length", "lr")}
    run["text"] = hashlib.sha256(text.encode()).hexdigest()
    if (checkpoint / ".metadata").exists():
        saved = sf.load_checkpoint(checkpoint, model, optimizer, scheduler=scheduler)
        if changed := [name for name in run if saved["run"][name] != run[name]]:
            sys.exit(f"{checkpoint} is of a run with another {changed[0]}; give a new --output")
        done = saved["step"]

    batches = itertools.islice(global_batches(len(rows), options.batch), done, options.steps)
    loader = DataLoader(rows, batch_sampler=(batch[job.rank() :: job.size()] for batch in batches))
    with tqdm(initial=done, total=options.steps, unit="step", disable=job.rank() != 0) as bar:
        for step, own_rows in enumerate(loader, done + 1):
            start = time.perf_counter()
            loss, tokens = backward(model, own_rows.to(job.device()), options)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            rate = tokens / (time.perf_counter() - start)
            if step % options.save_every == 0 or step == options.steps:
                sf.save_checkpoint(
                    checkpoint, model, optimizer, scheduler=scheduler, step=step, run=run
                )
            bar.set_postfix_str(f"loss {loss:.3f}, {rate:.0f} tokens/s", refresh=False)
            bar.update()
            if job.rank() == 0:
                bar.write(f"step {step}  loss {loss:.5f}")
                sys.stdout.flush()

    (model.merge_and_unload() if options.lora else model).save_pretrained(options.output / "model")
    if job.rank() == 0:
        tokenizer.save_pretrained(options.output / "model")
        print(f"the model is in {options.output / 'model'}")


if __name__ == "__main__":
    main()
