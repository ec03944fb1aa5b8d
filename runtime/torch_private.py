"""The private names of torch that runtime/ and multidevice/ use. Check each at an upgrade.

Ops spelled `aten._name`, most of them in library/attention_kernels.py, stay where they are called.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.utils._device import _device_constructors as device_constructors
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

_C: Any = torch._C

TensorGuards = _C._dynamo.guards.TensorGuards
# torch.empty takes four times as long.
empty_strided_cpu: Callable[..., torch.Tensor] = _C._dynamo.guards._empty_strided_cpu
is_torch_profiling: Callable[[], bool] = _C._autograd._profiler_enabled
is_autocasting = torch._C._is_any_autocast_enabled
any_requires_grad = torch._C._any_requires_grad
dispatch_mode_count = torch._C._len_torch_dispatch_stack
ensure_cuda_device_guard = torch._C._ensureCUDADeviceGuardSet
assert_async = torch._assert_async
cpu_flash_attention = torch._scaled_dot_product_flash_attention_for_cpu


def storage_use_count(storage: torch.UntypedStorage) -> int:
    """Its tensors, and one for its Python object."""
    count: int = _C._storage_Use_Count(storage._cdata)
    return count


def fused_sdp_choice(*arguments: Any, **named: Any) -> int:
    return torch._fused_sdp_choice(*arguments, **named)


def raw_stream_getter(index: int) -> Callable[[], int]:
    """A build without CUDA lacks this name."""
    return lambda: torch._C._cuda_getCurrentRawStream(index)


@cache
def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Whether torch has fast products of this type on this processor."""
    if (name := {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)) is None:
        return True
    has_mkldnn = torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
    return bool(has_mkldnn and getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")())


# Autograd makes these for a derivative that is zero everywhere. They have no memory at all.
is_zerotensor = torch.Tensor._is_zerotensor
