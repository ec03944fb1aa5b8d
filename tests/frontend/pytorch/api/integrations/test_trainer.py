"""transformers' Trainer and accelerate, in real jobs. The scenarios are in trainer_job.py."""

import pytest

from tests.launchers import launch, succeeded

JOBS = {
    "fsdp": ("torchrun", 2, "whole_life accelerate_loop lora_before bfloat16 checkpointing"),
    "dp": ("mpirun", 2, "lora_after accumulation own_module refusals"),
    "tp": ("mpirun", 2, "one_process whole_life accelerate_loop own_module bfloat16"),
    "tp_dp": ("torchrun", 4, "one_process"),
}


def assert_passes(folder, how, launcher, ranks, names):
    scenarios = [f"{name}:{how}" for name in names.split()]
    script = ("-m", "tests.frontend.pytorch.api.integrations.trainer_job", folder)
    job = launch(launcher, ranks, *script, *scenarios, timeout=550, HF_HUB_OFFLINE=1)
    assert succeeded(job).count(" passed on rank ") == ranks * len(scenarios)


def test_trainer_follows_one_process(tmp_path):
    assert_passes(tmp_path, "fsdp", "mpirun", 2, "one_process")


@pytest.mark.exhaustive
@pytest.mark.parametrize("how", JOBS)
def test_scenarios(how, tmp_path):
    assert_passes(tmp_path, how, *JOBS[how])
