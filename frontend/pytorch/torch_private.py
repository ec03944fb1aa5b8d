"""The private names of torch that this front end adds to runtime's. Check each at an upgrade.

Those that are slow to import are in torch_symbolic.py. Ops spelled `aten._name` stay where they
are used.
"""

import sys
import traceback
from collections import OrderedDict
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import Context
from functools import cache
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
)
from torch.optim.optimizer import _foreach_supported_types as foreach_types_for_optimizers
from torch.utils._foreach_utils import _foreach_supported_types as foreach_types_for_clipping
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as disable_current_modes
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as dispatch_modes
from torch.utils._pytree import SUPPORTED_NODES
from torch.utils._pytree import _get_node_type as get_node_type

DispatchKey = torch._C.DispatchKey
has_kernel = torch._C._dispatch_has_kernel
is_in_functorch_transform = torch._C._are_functorch_transforms_active
current_autograd_node = torch._C._current_autograd_node
current_backward_pass = torch._C._current_graph_task_id
will_run_in_this_backward = torch._C._will_engine_execute_node
# Whether this backward pass is a plain `backward()`, which adds to the `.grad` of every leaf.
is_accumulating_gradients = torch.autograd._is_checkpoint_valid
next_sequence_number = torch.autograd._get_sequence_nr
disabled_torch_function = torch._C._disabled_torch_function_impl
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
safe_softmax = torch._safe_softmax
disable_torch_function, disable_functorch = (
    torch._C.DisableTorchFunction,
    torch._C._DisableFuncTorch,
)
is_functorch_wrapper = torch._C._functorch.is_functorch_wrapped_tensor


# Of an op, an autograd node, a tensor, a DTensor and a module. None costs a Python call.
schema_of, overload_of = attrgetter("_schema"), attrgetter("_overloadname")
dispatch_cache_of = attrgetter("_dispatch_cache")
sequence_number_of = methodcaller("_sequence_nr")
version_of, local_tensor_of = attrgetter("_version"), attrgetter("_local_tensor")
hooks_of, dual_level_of = attrgetter("_backward_hooks"), attrgetter("_current_level")
HOOK_KEY = "shardfuse"  # that of our own hook on a tensor; torch numbers the others
MODULE_CALL = torch.nn.Module._call_impl.__code__
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
PARAMETER_MARK = "_is_param"
# In torch.utils.checkpoint: the saved-tensor hooks of a frame, which has a `recompute_fn`.
CHECKPOINT_HOOKS = "_checkpoint_hook"


class BareDispatchMode(TorchDispatchMode):
    """torch does not wrap its `__torch_dispatch__` in `torch.compiler.disable`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


@cache
def can_decompose(op: Any) -> bool:
    return bool(op._can_decompose())


def count_hooks(hooks: Collection[Any] | None) -> int:
    """Those that are not our own."""
    return sum(key != HOOK_KEY for key in hooks or ())


def function_of(node: Any) -> type | None:
    """The custom Function whose backward this node of autograd's graph is."""
    return getattr(node, "_forward_cls", None)


def is_eager_forced() -> bool:
    """By torch.compiler.set_stance, which would have imported this."""
    stance = getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None)
    return stance is not None and stance.stance == "force_eager"


def context_of_backward_caller() -> Context | None:
    """Some versions hand it to autograd's threads."""
    return torch._C._get_obj_in_tls("context") if torch._C._is_key_in_tls("context") else None


@contextmanager
def compiling_flag_set() -> Iterator[None]:
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


@contextmanager
def without_saved_tensors_hooks() -> Iterator[None]:
    autograd: Any = torch._C._autograd
    with ExitStack() as restore:
        while hooks := autograd._top_saved_tensors_default_hooks(True):
            autograd._pop_saved_tensors_default_hooks()
            restore.callback(autograd._push_saved_tensors_default_hooks, *hooks)
        yield


base_of = attrgetter("_base")
set_data = torch._C.TensorBase.data.__set__  # type: ignore[attr-defined]


def tracking_views() -> Any:
    """Inside `__torch_dispatch__`, views share no version counter unless they are made in this."""
    return torch._C._SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False)


def composite_kernel(op: Any) -> Any:
    """The kernel that spells an op in others, if it has no other. Autograd usually runs it."""
    has, key = torch._C._dispatch_has_kernel_for_dispatch_key, DispatchKey.CompositeImplicitAutograd
    if not has_kernel(op.name()) or not has(op.name(), key) or has(op.name(), DispatchKey.CPU):
        return None
    is_tracked = has(op.name(), DispatchKey.ADInplaceOrView)  # torch then ties its result itself

    def run(*arguments: Any, **named: Any) -> Any:
        with ExitStack() if is_tracked else tracking_views():
            return op._op_dk(key, *arguments, **named)

    return run


def restride(wrapper: torch.Tensor, shape: Any, strides: Any, offset: int) -> None:
    """Changes only what a wrapper subclass says of itself."""
    with torch._C._DisableTorchDispatch():
        wrapper.as_strided_(shape, strides, offset)


def another_fake(fake: FakeTensor) -> FakeTensor:
    """With the same sizes, strides and storage, and a version counter of its own."""
    with torch._C._DisableTorchDispatch(), disable_torch_function():
        made = torch.Tensor._make_subclass(
            FakeTensor, fake.data, dispatch_device=True, device_for_backend_keys=fake.fake_device
        )
    vars(made).update(vars(fake))
    return made


def storage_identity(tensor: torch.Tensor) -> int:
    """Unlike an address, it tells empty and meta storages apart."""
    return int(tensor.untyped_storage()._cdata)


def hook_first(tensor: Any, key: str, hook: Any) -> None:
    """Like `register_hook`, but a leaf has one hook for each key, which runs before the others."""
    hooks = tensor._backward_hooks
    if tensor.grad_fn is None:
        hooks = OrderedDict() if hooks is None else hooks
        others = [(name, other) for name, other in hooks.items() if name != key]
        hooks.clear()  # torch ignores `move_to_end`, and handles refer to this very dict
        hooks.update([(key, hook), *others])
        tensor._backward_hooks = hooks
        return
    # A dict that stayed would tie hooks that are added after an update in place to the old node.
    tensor._backward_hooks = OrderedDict({key: hook})
    tensor.grad_fn._register_hook_dict(tensor)
    tensor._backward_hooks = hooks


def is_in_custom_forward() -> bool:
    """Whether this is the forward of an autograd Function, which turns both modes off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


# accelerate's private names: what an Accelerator has prepared.
models_of, optimizers_of = attrgetter("_models"), attrgetter("_optimizers")
# transformers' own: how a model's class builds it, and which weights keep a wider type.
builder_of, dtype_planner_of = attrgetter("_from_config"), attrgetter("_get_dtype_plan")


is_all_true = torch.Tensor._is_all_true


def running_check() -> str | None:
    """Inside `torch._check_tensor_all`, what to say if it fails. transformers calls that `msg`."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    for place, frame in enumerate(frames):
        if frame.f_code is torch._check_tensor_all_with.__code__:
            texts = (caller.f_locals.get("msg") for caller in frames[place : place + 3])
            return next((text for text in texts if type(text) is str), "a check failed")
    return None


def set_sequence_number(node: Any, number: int) -> None:
    node._set_sequence_nr(number)
