"""Refuses `plain.data = sharded`, which would leave the plain tensor with a null pointer.

torch tells neither tensor of the assignment, but it asks the dispatcher whether their types fit.
"""

from __future__ import annotations

import torch

from shardfuse.errors import InputError

_FITS = torch.ops.aten._has_compatible_shallow_copy_type.default
_LIBRARY = torch.library.Library("aten", "IMPL")


def refuse_as_data_of_others(kind: type[torch.Tensor]) -> None:
    def fits(tensor: torch.Tensor, data: torch.Tensor) -> bool:
        if isinstance(data, kind) and not isinstance(tensor, kind):
            raise InputError(
                "a ShardedTensor cannot become the .data of a plain tensor; assign its .full(), or "
                "use copy_"
            )
        return bool(_FITS.decompose(tensor, data))

    # Only subclasses and modes have this key, so plain tensors never come here.
    _LIBRARY.impl(_FITS, fits, "PythonTLSSnapshot")
