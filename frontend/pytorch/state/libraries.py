"""Which code is followed, which is trusted, and which has effects that a capture cannot repeat."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache, lru_cache
from types import FunctionType, MethodDescriptorType, MethodType, ModuleType, WrapperDescriptorType
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def _prefixes(names: str) -> tuple[str, ...]:
    return tuple(f"{name}." for name in names.split())


# What these compute depends only on their arguments, and on settings that each call compares.
_TRUSTED = _prefixes(
    """shardfuse torch sympy mpmath numpy packaging typing typing_extensions abc enum importlib
    inspect re warnings"""
)
_FOLLOWED_ALL_THE_SAME = _prefixes(
    """torch.nn.modules torch.nn.utils torch.nn.parallel torch.optim torch.distributions torch.ao
    torch.amp.grad_scaler torch.distributed.algorithms torch.utils.data torch.utils.tensorboard"""
)
# Compiled modules that keep no state of their own. No other can be looked into.
_PURE = _prefixes(
    """builtins math cmath operator _operator itertools functools _functools collections
    _collections _abc _contextvars _thread threading _weakref weakref _warnings _sre sys types array
    _struct _heapq _bisect _json _string decimal"""
)
_IMPURE = _prefixes(
    """builtins.print builtins.input builtins.breakpoint builtins.exec builtins.eval
    builtins.globals operator.attrgetter operator.methodcaller
    numpy.random numpy.load numpy.loadtxt numpy.save numpy.savez numpy.savetxt numpy.fromfile
    torch.random torch.cuda.random torch._C.Generator torch.serialization.save
    torch.serialization.load torch.set_default_device torch.distributed.distributed_c10d
    shardfuse.frontend.pytorch.tensor shardfuse.launch.communicator.Communicator.barrier"""
)
_HARMLESS_ALL_THE_SAME = (
    *("get_rank", "get_world_size", "is_initialized", "get_backend"),
    *("ShardedTensor", "mesh", "spec", "data"),
)
_HEAP_TYPE = 1 << 9  # the flag that every class written in Python has
# Getters whose answers are guarded, if the function asks.
FLAGS = (
    torch.is_inference_mode_enabled,
    torch.is_anomaly_enabled,
    torch.are_deterministic_algorithms_enabled,
    torch.get_float32_matmul_precision,
    torch.get_num_threads,
    torch.backends.mha.get_fastpath_enabled,
    torch.backends.cuda.flash_sdp_enabled,
    torch.backends.cuda.mem_efficient_sdp_enabled,
    torch.backends.cuda.math_sdp_enabled,
)


@cache
def is_trusted(module: object) -> bool:
    dotted = f"{module}."
    return dotted.startswith(_TRUSTED) and not dotted.startswith(_FOLLOWED_ALL_THE_SAME)


def is_standard(module: object) -> bool:
    return str(module).partition(".")[0] in sys.stdlib_module_names


def is_impure_name(name: str) -> bool:
    return f"{name}.".startswith(_IMPURE) and name.rpartition(".")[2] not in _HARMLESS_ALL_THE_SAME


def for_each_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Remembers its answers, as a model has many objects of a few classes."""
    return lru_cache(maxsize=1024)(function)


@for_each_class
def is_native(kind: type) -> bool:
    """Whether the class is compiled, and so may hold state that Python does not show."""
    methods = (
        x for x in vars(kind).values() if type(x) in (MethodDescriptorType, WrapperDescriptorType)
    )
    return not kind.__flags__ & _HEAP_TYPE or any(x.__objclass__ is kind for x in methods)


def impurity(value: Any) -> str | None:
    """The name of what makes its use an effect, or a read of something that has no guard."""
    kind = type(value)
    if kind is FunctionType:
        return name if is_impure_name(name := f"{value.__module__}.{value.__qualname__}") else None
    if issubclass(kind, MethodType | ModuleType | torch.Tensor):
        return None
    is_class = issubclass(kind, type)
    if not is_class and hasattr(kind, "__next__") and _is_opaque(kind):
        return f"an iterator ({kind.__name__})"
    own = value if is_class else kind
    parts = [base for base in own.__mro__ if is_native(base)]
    is_compiled_function = not is_class and is_native(kind) and not hasattr(value, "__wrapped__")
    if is_compiled_function and all(
        getattr(value, x, None) for x in ("__module__", "__qualname__")
    ):
        parts.append(value)
    for part in parts:
        name = f"{part.__module__}.{part.__qualname__}"
        is_known = is_trusted(part.__module__) or is_trusted(own.__module__)
        if is_impure_name(name) or not (is_known or name.startswith(_PURE)):
            return name.removeprefix("builtins.")
    return None


def _is_opaque(kind: type) -> bool:
    return is_native(kind) or is_trusted(kind.__module__)
