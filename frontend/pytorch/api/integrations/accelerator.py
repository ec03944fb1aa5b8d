"""accelerate's `Accelerator` with a parallelized model, which takes DDP's place."""

from __future__ import annotations

import inspect
from collections import defaultdict
from contextlib import ExitStack
from types import MethodType
from typing import Any

import torch
from torch import nn

from shardfuse.errors import OptionError
from shardfuse.frontend.pytorch.api.adoption import adopt
from shardfuse.frontend.pytorch.api.data_parallel import model_in
from shardfuse.frontend.pytorch.api.integrations.patching import Methods, Stock
from shardfuse.frontend.pytorch.api.integrations.states import (
    gathered,
    giving,
    is_sharded,
    shard_loaded_state,
)
from shardfuse.frontend.pytorch.api.integrations.turns import Turns
from shardfuse.frontend.pytorch.data_parallel.model import has_stored
from shardfuse.frontend.pytorch.files.weight_files import identity_of
from shardfuse.frontend.pytorch.placed import distribution_of
from shardfuse.frontend.pytorch.tensor.initial import from_first
from shardfuse.frontend.pytorch.torch_private import models_of, optimizers_of
from shardfuse.launch.communicator import Communicator


def check_setup(accelerator: Any) -> None:
    size, seen = Communicator.instance().size(), accelerator.num_processes
    if seen != size:
        raise OptionError(
            f"the job has {size} ranks, but accelerate counts {seen}; call "
            "Communicator.instance().process_group() first, and on CPUs pass "
            "TrainingArguments(use_cpu=True) or Accelerator(cpu=True)"
        )
    kind, sizes = accelerator.distributed_type.value, accelerator.parallelism_config
    conflicts = {
        kind: kind in ("FSDP", "DEEPSPEED", "MEGATRON_LM"),
        "parallelism_config": sizes is not None and sizes.total_size > sizes.dp_replicate_size,
        "torch.compile": accelerator.state.dynamo_plugin.backend.value != "NO",
    }
    if conflict := next((name for name, is_on in conflicts.items() if is_on), None):
        raise OptionError(
            f"accelerate is set to use {conflict}, and parallelize has already sharded and "
            "compiled this model; turn that off, and put the sharding in the plan"
        )


def _prepare_model(
    stock: Stock, accelerator: Any, model: Any, *arguments: Any, **named: Any
) -> Any:
    if not is_sharded(model):
        return stock(model, *arguments, **named)
    check_setup(accelerator)
    if "_shardfuse_forward" not in vars(model):
        _stand_in_for_ddp(model, accelerator.native_amp)
    # In evaluation mode, accelerate does everything but wrap the model.
    return stock(model, device_placement=False, evaluation_mode=True)


def _stand_in_for_ddp(module: nn.Module, has_autocast: bool) -> None:
    """The parallelized module may be a part of this one, beside plain parameters."""
    job, model, state = Communicator.instance(), model_in(module), dict(module.named_parameters())
    plain = {name: x for name, x in state.items() if not distribution_of(x)}
    if model is not None:
        adopt(plain, model.meshes)
        team, merges = model.replica.communicator, not has_stored(state)
    else:  # every rank runs every batch, so their gradients are equal
        for parameter in plain.values():
            parameter.detach().copy_(from_first(parameter, tuple(range(job.size()))).detach())
        team, merges = job, True
    turns = Turns(team, merges) if team.size() > 1 else None
    if turns is not None or has_autocast:
        _make_forward_a_method(module, turns)


def _make_forward_a_method(module: nn.Module, turns: Turns | None) -> None:
    """accelerate's wrapper around anything else would not follow a `deepcopy` of the module."""

    def forward(self: nn.Module, /, *arguments: Any, **named: Any) -> Any:
        own = vars(self)["_shardfuse_forward"]
        return own(*arguments, **named) if turns is None else turns.run(own, arguments, named)

    signature = inspect.signature(module.forward)
    first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    parameters = [first, *signature.parameters.values()]
    vars(forward)["__signature__"] = signature.replace(parameters=parameters)
    vars(module).update(_shardfuse_forward=module.forward, forward=MethodType(forward, module))


def _prepare_optimizer(stock: Stock, _: Any, optimizer: Any, *arguments: Any, **named: Any) -> Any:
    prepared = stock(optimizer, *arguments, **named)
    if prepared is not optimizer and is_sharded(optimizer):
        optimizer.register_load_state_dict_pre_hook(shard_loaded_state)
    return prepared


def _get_state_dict(stock: Stock, _: Any, model: Any, *arguments: Any, **named: Any) -> Any:
    state = stock(model, *arguments, **named)
    return gathered(state) if is_sharded(model) else state


def _save_state(stock: Stock, accelerator: Any, *arguments: Any, **named: Any) -> Any:
    on_each_node = accelerator.project_configuration.save_on_each_node
    saves = accelerator.is_local_main_process if on_each_node else accelerator.is_main_process
    with ExitStack() as stack:
        for optimizer in filter(is_sharded, optimizers_of(accelerator)):
            stack.enter_context(giving(optimizer, gathered(optimizer.state_dict(), saves)))
        return stock(*arguments, **named)


def _load_state(stock: Stock, accelerator: Any, *arguments: Any, **named: Any) -> Any:
    """safetensors finds a model's ties by their memory, which ShardedTensors do not have."""
    tokens: defaultdict[object, torch.Tensor] = defaultdict(lambda: torch.ones(1, device="cpu"))
    with ExitStack() as stack:
        for model in filter(is_sharded, models_of(accelerator)):
            ties = {name: tokens[identity_of(x)] for name, x in model.state_dict().items()}
            stack.enter_context(giving(model, ties))
            named.setdefault("map_location", "cpu")  # the whole state may not fit a GPU
        return stock(*arguments, **named)


METHODS: Methods = {
    "prepare_model": _prepare_model,
    "prepare_optimizer": _prepare_optimizer,
    "get_state_dict": _get_state_dict,
    "save_state": _save_state,
    "load_state": _load_state,
}
