"""`trainer_job.py FOLDER SCENARIO:HOW ...` on real ranks, as accelerate's state is the process'.

Most scenarios run twice, and a parallelized model must do what a plain one does under DDP.
"""

import copy
import inspect
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

import shardfuse as sf
from shardfuse.errors import OptionError
from shardfuse.frontend.pytorch.data_parallel.traffic import Traffic
from shardfuse.multidevice import Communicator
from tests.frontend.pytorch.api.integrations.models import llama, parallelized, tokens
from tests.frontend.pytorch.one_device import filled

JOB = Communicator.instance()
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


def examples(count):
    """Of different lengths, with a column that the model does not take."""
    rows = [tokens(n, 3 + n * 3 % 7) for n in range(count)]
    return [{"input_ids": row, "labels": row, "source": n} for n, row in enumerate(rows)]


def padded(batch):
    assert all("source" not in example for example in batch)
    labels = pad_sequence([x["labels"] for x in batch], batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


def trainer_for(model, folder, **options):
    usual = {
        "use_cpu": True, "per_device_train_batch_size": 2, "per_device_eval_batch_size": 2,
        "max_steps": 4, "learning_rate": 0.01, "adam_epsilon": 1e-4, "max_grad_norm": 0.5,
        "logging_steps": 1, "report_to": "none", "disable_tqdm": True,
    }  # fmt: skip
    arguments = transformers.TrainingArguments(str(folder), **usual | options)
    data = {"train_dataset": examples(10 * JOB.size()), "eval_dataset": examples(7)}
    trainer = transformers.Trainer(model, arguments, padded, **data)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def logged(trainer):
    history = trainer.state.log_history
    return [x[key] for x in history for key in ("loss", "grad_norm", "eval_loss") if key in x]


def assert_same_weights(parallel, plain, **tolerances):
    assert_close(sf.full_state_dict(parallel), sf.full_state_dict(plain), **tolerances or CLOSE)


def captures(parallel):
    return parallel.explain.__self__._function().capture_count


def one_process(folder, how):
    """Each step takes the whole data set, in two padded microbatches for each rank."""
    parallel, plain = parallelized(llama(), how), llama()
    trainer = trainer_for(
        parallel, folder, gradient_accumulation_steps=2, max_steps=2, lr_scheduler_type="constant"
    )
    trainer.train_dataset = examples(4 * JOB.size())
    trainer.train()
    batch = padded([{"labels": x["labels"]} for x in trainer.train_dataset])
    optimizer, log = torch.optim.AdamW(plain.parameters(), 0.01, eps=1e-4, weight_decay=0), []
    for _ in range(2):
        optimizer.zero_grad()
        (loss := plain(**batch).loss).backward()
        log += [loss.item(), nn.utils.clip_grad_norm_(plain.parameters(), 0.5).item()]
        optimizer.step()
    assert_close(logged(trainer), log, **CLOSE)
    assert_same_weights(parallel, plain)
    saved = transformers.AutoModelForCausalLM.from_pretrained(folder / "checkpoint-2")
    assert_same_weights(saved, plain)
    state = torch.load(folder / "checkpoint-2/optimizer.pt")["state"]
    assert_close(state[0]["exp_avg"], optimizer.state_dict()["state"][0]["exp_avg"], **CLOSE)


def assert_whole_life(folder, make, make_plain):
    """Trains, evaluates, saves, resumes, and ends on the best checkpoint, which is the first."""
    options = {
        "gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 2,
        "save_steps": 2, "load_best_model_at_end": True, "greater_is_better": True,
        "metric_for_best_model": "loss",
    }  # fmt: skip
    plain = trainer_for(make_plain(), folder / "plain", **options)
    plain.train()
    expected = plain.predict(examples(7))
    assert plain.state.best_global_step == 2
    for name, checkpoint in (("first", None), ("resumed", folder / "first/checkpoint-2")):
        trainer = trainer_for(make(), folder / name, **options)
        trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        assert_close(logged(trainer), logged(plain), **CLOSE)
        assert_same_weights(trainer.model, plain.model)
        # To train, and to evaluate with a mask and without. The first save changes the config.
        assert captures(trainer.model) <= 5
        for file in (folder / "plain/checkpoint-4").glob("*.safetensors"):
            own = folder / name / "checkpoint-4" / file.name
            assert_close(load_file(own), load_file(file), **CLOSE)
    assert_close(trainer.predict(examples(7))[:2], expected[:2], **CLOSE)
    trainer.save_model(folder / "final")
    assert_close(load_file(folder / "final" / file.name), load_file(checkpoint / file.name))
    return trainer


def whole_life(folder, how):
    def tied():
        return llama(tie_word_embeddings=True)

    assert_whole_life(folder, lambda: parallelized(tied(), how), tied)


def with_lora(model):
    import peft

    torch.manual_seed(0)
    layers = {"target_modules": ["q_proj", "down_proj"], "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM", **layers))


def lora_before(folder, how):
    def plain():
        return with_lora(llama())

    trainer = assert_whole_life(folder, lambda: parallelized(plain(), how), plain)
    assert len(trainer.optimizer.state) == 4


def lora_after(folder, how):
    assert_whole_life(
        folder, lambda: with_lora(parallelized(llama(), how)), lambda: with_lora(llama())
    )


def accumulation(folder, how):
    """Three microbatches a step reduce as often as one."""
    counts = []
    for steps in (1, 3):
        trainer = trainer_for(
            parallelized(llama(), how), folder, gradient_accumulation_steps=steps, max_steps=1
        )
        real = Traffic._start_averaging
        with mock.patch.object(Traffic, real.__name__, autospec=True, side_effect=real) as spy:
            trainer.train()
        counts.append(spy.call_count)
    assert counts[0] == counts[1] > 0


def bfloat16(folder, how):
    parallel, batch = parallelized(llama(), how), tokens(0, 2, 5)
    forward, options = parallel.forward, {"bf16": True, "max_steps": 2, "save_strategy": "no"}
    plain, trainer = (trainer_for(x, folder, **options) for x in (llama(), parallel))
    for each in (plain, trainer):
        each.train()
    assert_close(logged(trainer), logged(plain), rtol=0.02, atol=0)
    assert captures(parallel) == 1 and parallel.explain(batch).kernels
    assert inspect.signature(parallel.forward) == inspect.signature(llama().forward)
    with torch.no_grad():
        rounded = parallel(batch).logits
        assert torch.equal(rounded, rounded.bfloat16().float())
        twin = copy.deepcopy(parallel)
        twin.lm_head.weight.zero_()
        assert not twin(batch).logits.any()
        assert trainer.accelerator.unwrap_model(parallel, keep_fp32_wrapper=False) is parallel
        assert_close(parallel(batch).logits, forward(batch).logits)


def checkpointing(folder, how):
    """With LoRA, where no input of the first checkpointed layer is a trained parameter."""
    options = {"gradient_checkpointing": True, "max_steps": 2, "save_strategy": "no"}
    models = parallelized(with_lora(llama()), how), with_lora(llama())
    for model in models:
        trainer_for(model, folder, **options).train()
    assert_same_weights(*models)
    assert captures(models[0]) == 1


class Classifier(nn.Module):
    """Only its body is parallelized, and each rank has drawn a head of its own."""

    def __init__(self, how):
        super().__init__()
        body = filled(nn.Sequential(nn.Embedding(32, 8), nn.Linear(8, 8), nn.Tanh()))
        plan = {"1.weight": sf.P(how, stored="dp" if how == "dp" else None)}
        if how is not None:
            mesh = sf.DeviceMesh(range(JOB.size()), [how])
            body = sf.parallelize(body, mesh, plan, data_parallel=how if how == "dp" else None)
        torch.manual_seed(JOB.rank())
        self.body, self.head = body, nn.Linear(8, 32)

    def forward(self, input_ids, attention_mask, labels):
        logits = self.head(self.body(input_ids))
        return {"loss": nn.functional.cross_entropy(logits.transpose(1, 2), labels)}


def own_module(folder, how):
    models = Classifier(how), Classifier(None)
    for name, model in zip(("parallel", "plain"), models, strict=True):
        trainer_for(model, folder / name, max_steps=2).train()
    assert_same_weights(*models)
    saved = load_file(folder / "parallel/checkpoint-2/model.safetensors")
    assert_close(saved, models[1].state_dict(), **CLOSE)


def accelerate_loop(folder, how):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    def run(model, folder, resumes=False):
        AcceleratorState._reset_state(reset_partial_state=True)
        accelerator, log = Accelerator(cpu=True, gradient_accumulation_steps=2), []
        data = [{"labels": x["labels"]} for x in examples(4 * JOB.size())]
        loader = torch.utils.data.DataLoader(data, 2, collate_fn=padded)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        if resumes:
            accelerator.load_state(folder)
        for epoch in range(resumes, 2):
            for batch in loader:
                with accelerator.accumulate(model):
                    labels, logits = batch.pop("labels"), model(**batch).logits
                    loss = nn.functional.cross_entropy(logits.transpose(1, 2), labels)
                    accelerator.backward(loss)
                    if accelerator.sync_gradients:
                        log.append(accelerator.clip_grad_norm_(model.parameters(), 0.5).item())
                    optimizer.step()
                    optimizer.zero_grad()
                log += accelerator.gather(loss.detach()).tolist()
            if epoch == 0:
                accelerator.save_state(folder)
        accelerator.save_model(model, folder / "model")
        state = accelerator.get_state_dict(model)
        accelerator.unwrap_model(model).save_pretrained(
            folder / "export", is_main_process=accelerator.is_main_process, state_dict=dict(state)
        )
        accelerator.wait_for_everyone()
        files = [load_file(folder / name / "model.safetensors") for name in ("model", "export")]
        return log[len(log) // 2 * (not resumes) :], dict(state), files

    expected = run(llama(tie_word_embeddings=True), folder / "plain")
    for resumes in (False, True):
        parallel = parallelized(llama(tie_word_embeddings=True), how)
        assert_close(run(parallel, folder / "parallel", resumes), expected, **CLOSE)


def refusals(folder, how):
    parallel = parallelized(llama(), how)
    with pytest.raises(OptionError, match=r"accelerate counts 1.*use_cpu=True"):
        trainer_for(parallel, folder, use_cpu=False)
    with pytest.raises(OptionError, match=r"torch\.compile"):
        trainer_for(parallel, folder, torch_compile=True)


if __name__ == "__main__":
    warnings.filterwarnings("error", ".* (runs op by op|is captured again)")
    JOB.process_group()
    for scenario in sys.argv[2:]:
        name, how = scenario.split(":")
        globals()[name](Path(sys.argv[1], name, how), how)
        print(f"{scenario} passed on rank {JOB.rank()}", flush=True)
