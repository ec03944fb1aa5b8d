"""peft's adapters on a parallelized model, whether they came before `parallelize` or after it.

peft wraps a model twice: a `PeftModel` holds a *tuner*, which holds the *base*. Only the wrappers
of a parallelized base are changed, and each through attributes of its own.
"""

from __future__ import annotations

import copy
import inspect
import sys
from collections.abc import Iterable, Iterator
from functools import cache, partial
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from shardfuse.errors import OptionError
from shardfuse.frontend.pytorch.api.adoption import adopt, become
from shardfuse.frontend.pytorch.api.data_parallel import DataParallelForward
from shardfuse.frontend.pytorch.api.forward import Forward
from shardfuse.frontend.pytorch.api.integrations.patching import Methods, Stock
from shardfuse.frontend.pytorch.api.integrations.states import gathered, is_sharded
from shardfuse.frontend.pytorch.files.export import save_pretrained
from shardfuse.frontend.pytorch.placed import distribution_of
from shardfuse.frontend.pytorch.specs import P, spec_for
from shardfuse.frontend.pytorch.tensor.sharded_tensor import ShardedTensor, shard

_WITHOUT_BASE = (True, False, "gaussian", "orthogonal", "eva")


def parallelize_base(module: Any) -> list[nn.Module]:
    """`generate` calls a PeftModel's base directly, and `merge_and_unload` returns it. So it gets
    a compiled forward too, and is returned."""
    if not _is_peft_model(module):
        return []
    base = module.base_model.model if _is_tuner(module.base_model) else module.get_base_model()
    outer = module.forward
    _, _, mesh, in_specs, options = outer._made_from
    # A list of specs follows the order of the wrapper's arguments.
    own_forward, in_specs = vars(base).get("forward"), in_specs if type(in_specs) is P else None
    if isinstance(outer, DataParallelForward):
        DataParallelForward(base, own_forward, outer.model, in_specs, options).install()
    else:
        Forward(base, own_forward, mesh, in_specs, options).install()
    return [base]


def integrate(module: nn.Module) -> None:
    _watch_for_wrappers()
    if "peft" in sys.modules:
        for each in module.modules():
            _integrate_wrapper(each)
            for config in vars(each).get("peft_config", {}).values():
                _refuse_ties(config)
        _place_adapters(module, module.parameters())


@cache
def _watch_for_wrappers() -> None:
    """peft tells a model nothing when it wraps it, but torch does."""

    def on_new_child(parent: nn.Module, _: str, child: nn.Module | None) -> None:
        if (_is_peft_model(parent) or _is_tuner(parent)) and is_sharded(child):
            _integrate_wrapper(parent)

    register_module_module_registration_hook(on_new_child)


def _is_peft_model(module: nn.Module) -> bool:
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(module, peft.PeftModel | peft.PeftMixedModel)


def _is_tuner(module: nn.Module) -> bool:
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    return tuners is not None and isinstance(module, tuners.BaseTuner)


def _integrate_wrapper(wrapper: nn.Module) -> None:
    methods: Methods = {}
    if _is_tuner(wrapper):
        methods = {
            "inject_adapter": _inject_adapter,
            "disable_adapter_layers": _disable_adapter_layers,
            "merge_and_unload": _merge_and_unload,
        }
    elif _is_peft_model(wrapper):
        methods = {"add_adapter": _add_adapter, "save_pretrained": _save_pretrained}
    for name, own in methods.items():
        vars(wrapper)[name] = partial(own, getattr(type(wrapper), name).__get__(wrapper), wrapper)


def _inject_adapter(
    stock: Stock, tuner: Any, model: nn.Module, adapter_name: str, *arguments: Any, **named: Any
) -> None:
    config = tuner.peft_config[adapter_name]
    if (how := getattr(config, "init_lora_weights", True)) not in _WITHOUT_BASE:
        raise OptionError(
            f"init_lora_weights={how!r} works on the base's whole weights, and this model's are "
            "sharded; add the adapter before parallelize"
        )
    stock(model, adapter_name, *arguments, **named)
    _refuse_ties(config)  # only now does it say so
    _adopt_adapters(tuner)


def _add_adapter(stock: Stock, model: nn.Module, *arguments: Any, **named: Any) -> None:
    """A prompt's parameters are outside the base, and no tuner adds them."""
    stock(*arguments, **named)
    _adopt_adapters(model)


def _adopt_adapters(wrapper: nn.Module) -> None:
    """Each rank has drawn initial values of its own."""
    meshes = {where.mesh: None for x in wrapper.parameters() if (where := distribution_of(x))}
    # Those on the meta device are about to be replaced by a file's.
    new = {n: x for n, x in wrapper.named_parameters() if not distribution_of(x) and not x.is_meta}
    adopt(new, sorted(meshes, key=lambda mesh: -mesh.size))
    _place_adapters(wrapper, new.values())


def _refuse_ties(config: Any) -> None:
    if getattr(config, "target_modules_to_tie", None):
        raise OptionError(
            "ensure_weight_tying makes two adapters share memory, which sharded ones cannot; "
            "drop it, or put the embedding in modules_to_save"
        )


def _place_adapters(module: nn.Module, movable: Iterable[nn.Parameter]) -> None:
    """A replicated LoRA matrix is split like its layer, along the axis that they have in common.
    Its gradient then needs no gathering."""
    replicated = {id(x) for x in movable if (where := distribution_of(x)) and where.is_everywhere()}
    for layer in module.modules():
        for matrix, weight, spec in _specs_of_matrices(layer):
            if id(matrix) in replicated:
                become(matrix, shard(matrix.local, weight.mesh, spec))


def _specs_of_matrices(layer: Any) -> Iterator[tuple[Any, ShardedTensor, P]]:
    if not isinstance(layer, sys.modules["peft"].tuners.lora.Linear):
        return
    weight = layer.get_base_layer().weight
    where = distribution_of(weight)
    if where and (spec := spec_for(where.in_use, tuple(weight.shape))) and spec.entries:
        rows, columns = (*spec.entries, None)[:2]
        outputs, inputs = (columns, rows) if layer.fan_in_fan_out else (rows, columns)
        yield from ((x.weight, weight, P(None, inputs)) for x in layer.lora_A.values())
        yield from ((x.weight, weight, P(outputs)) for x in layer.lora_B.values())


def _disable_adapter_layers(stock: Stock, tuner: Any) -> None:
    """Left to peft, the next forward would unmerge them, and so update its own weights."""
    if any(getattr(layer, "merged_adapters", None) for layer in tuner.modules()):
        tuner.unmerge_adapter()
    stock()


def _merge_and_unload(stock: Stock, tuner: nn.Module, *arguments: Any, **named: Any) -> Any:
    """peft compares the embeddings' `data_ptr` to see whether they are still tied."""
    sharded = [x for x in tuner.parameters() if isinstance(x, ShardedTensor)]
    for parameter in sharded:
        vars(parameter)["data_ptr"] = partial(id, parameter)
    try:
        return stock(*arguments, **named)
    finally:
        for parameter in sharded:
            del vars(parameter)["data_ptr"]


def _save_pretrained(stock: Stock, model: Any, *arguments: Any, **named: Any) -> None:
    named |= zip(inspect.signature(stock).parameters, arguments, strict=False)
    if all(x.peft_type == "LORA" or x.is_prompt_learning for x in model.peft_config.values()):
        named["state_dict"] = _without_base(model, named.get("state_dict") or model.state_dict())
    stand_in = copy.copy(model)
    if learned := [name for name, x in model.peft_config.items() if x.is_prompt_learning]:
        # These are computed, which rank 0 cannot do alone.
        prompts = gathered({name: model.get_prompt_embedding_to_save(name) for name in learned})
        vars(stand_in)["get_prompt_embedding_to_save"] = prompts.__getitem__
    save_pretrained(stand_in, **named)


def _without_base(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """So that it is not gathered. Of the base, peft may save only biases and embeddings."""
    getters = (getattr(model, f"get_{x}_embeddings", None) for x in ("input", "output"))
    layers = [getter() for getter in getters if getter]
    embeddings = tuple(f"{name}." for name, x in model.named_modules() if x in layers)
    return {
        name: tensor
        for name, tensor in state.items()
        if name.startswith(embeddings) or {*model.peft_config, "bias"} & {*name.split(".")}
    }
