"""`from_pretrained`: a model of transformers, of which each rank holds only its part."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from shardfuse.errors import InputError
from shardfuse.frontend.pytorch.api.modules import ParallelPlan, parallelize
from shardfuse.frontend.pytorch.files.weights import load_safetensors, meta_parameters, untie
from shardfuse.frontend.pytorch.placed import named_state
from shardfuse.frontend.pytorch.torch_private import builder_of, dtype_planner_of
from shardfuse.ir.mesh import DeviceMesh

_BUILDING = threading.Lock()  # simulated ranks share torch's hooks and its default dtype


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    mesh: DeviceMesh,
    plan: ParallelPlan | Callable[[Any], ParallelPlan],
    *,
    model_class: Any = None,
    dtype: torch.dtype | None = None,
    **parallelize_options: Any,
) -> Any:
    """Builds, parallelizes and loads it. As in transformers, it is in evaluation mode.

    `plan` may be a function of the model. `model_class` is AutoModelForCausalLM by default, and
    `dtype` is the one that the model was saved in.
    """
    import transformers

    folder = _folder_of(name_or_path)
    with _BUILDING:
        model = _without_weights(model_class or transformers.AutoModelForCausalLM, folder, dtype)
        for name in untie(model, folder):
            model.all_tied_weights_keys.pop(name, None)
    model.name_or_path = model.config.name_or_path = str(name_or_path)
    if model.can_generate() and (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    parallel = parallelize(
        model, mesh, plan(model) if callable(plan) else plan, **parallelize_options
    )
    load_safetensors(parallel, folder)
    return parallel


def _folder_of(name_or_path: str | os.PathLike[str]) -> Path:
    from huggingface_hub import snapshot_download

    if (folder := Path(name_or_path).expanduser()).is_dir():
        return folder
    if not isinstance(name_or_path, str) or not re.fullmatch(r"(\w[\w.-]*/)?[\w.-]+", name_or_path):
        raise InputError(f"{name_or_path} is no folder; give one, or a model's name on the Hub")
    wanted = ["config.json", "generation_config.json", "model*.safetensors*"]
    return Path(snapshot_download(name_or_path, allow_patterns=wanted))


def _without_weights(model_class: Any, folder: Path, dtype: torch.dtype | None) -> Any:
    from transformers import AutoConfig

    config = (getattr(model_class, "config_class", None) or AutoConfig).from_pretrained(folder)
    if getattr(config, "quantization_config", None):
        raise InputError(f"the model in {folder} is quantized; load one that is not")
    dtype = dtype or config.dtype or torch.float32
    with meta_parameters():
        build = getattr(model_class, "from_config", None) or builder_of(model_class)
        model = build(config, dtype=dtype)
    # A model names the weights that a half type would spoil.
    for pattern, wide in dtype_planner_of(model)(dtype).items():
        for name, tensor in named_state(model).items():
            if re.search(pattern.replace("*", ".*"), name) and tensor.is_floating_point():
                tensor.data = tensor.data.to(wide)
    return model.eval()
