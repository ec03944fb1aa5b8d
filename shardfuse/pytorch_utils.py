"""nvFuser's helpers for programs and tests that use torch."""

import functools
import gc
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from shardfuse.ir.dtypes import DataType
from shardfuse.runtime.torch_types import DATA_TYPES

__all__ = [
    "DataType",
    "python_scalar_to_nvfuser_dtype",
    "retry_on_oom_or_skip_test",
    "torch_dtype_to_nvfuser_dtype",
]

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# bool comes first, as a bool is an int too.
_PYTHON_TYPES = {
    bool: DataType.Bool,
    int: DataType.Int,
    float: DataType.Double,
    complex: DataType.ComplexDouble,
}


def torch_dtype_to_nvfuser_dtype(dtype: torch.dtype | type) -> DataType:
    """It also takes the types bool, int, float and complex."""
    known: dict[object, DataType] = dict([*DATA_TYPES.items(), *_PYTHON_TYPES.items()])
    known[torch.float4_e2m1fn_x2] = DataType.Float4_e2m1fn_x2
    if dtype not in known:
        raise TypeError(f"{dtype!r} has no DataType; use one of {', '.join(map(str, known))}")
    return known[dtype]


def python_scalar_to_nvfuser_dtype(value: complex) -> DataType:
    for python_type, dtype in _PYTHON_TYPES.items():
        if isinstance(value, python_type):
            return dtype
    raise TypeError(f"a {type(value).__name__} has no DataType; pass a bool, int, float or complex")


def retry_on_oom_or_skip_test(test: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """A test that runs out of GPU memory runs again with the caches emptied, or else is skipped."""

    @functools.wraps(test)
    def retried(*arguments: Parameters.args, **named: Parameters.kwargs) -> Result:
        try:
            return test(*arguments, **named)
        except torch.OutOfMemoryError:
            pass  # in here, the traceback still holds the test's tensors
        gc.collect()
        torch.cuda.empty_cache()
        try:
            return test(*arguments, **named)
        except torch.OutOfMemoryError as error:
            import pytest  # only tests get here, and shardfuse does not depend on it

            pytest.skip(f"out of memory twice: {error}")

    return retried
