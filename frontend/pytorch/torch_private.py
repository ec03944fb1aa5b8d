"""The private names of torch that this front end adds to runtime's. Check each at an upgrade.

Those that are slow to import are in torch_symbolic.py. Ops spelled `aten._name` stay where they
are used.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import Context
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
    UnsupportedOperatorException,
)
from torch.optim.optimizer import _foreach_supported_types as foreach_types_for_optimizers
from torch.utils._foreach_utils import _foreach_supported_types as foreach_types_for_clipping
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as disable_current_modes
from torch.utils._pytree import SUPPORTED_NODES
from torch.utils._pytree import _get_node_type as get_node_type

DispatchKey = torch._C.DispatchKey
has_kernel = torch._C._dispatch_has_kernel
is_in_functorch_transform = torch._C._are_functorch_transforms_active
current_autograd_node = torch._C._current_autograd_node
next_sequence_number = torch.autograd._get_sequence_nr
disabled_torch_function = torch._C._disabled_torch_function_impl
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
safe_softmax = torch._safe_softmax

# Of an op, an autograd node, a tensor, a DTensor and a module. None costs a Python call.
schema_of, overload_of = attrgetter("_schema"), attrgetter("_overloadname")
dispatch_cache_of = attrgetter("_dispatch_cache")
sequence_number_of = methodcaller("_sequence_nr")
version_of, local_tensor_of = attrgetter("_version"), attrgetter("_local_tensor")
children_of, state_dicts_of = attrgetter("_modules"), attrgetter("_parameters", "_buffers")
PARAMETER_MARK = "_is_param"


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
