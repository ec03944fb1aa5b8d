"""The quickest of torch's matrix products for this processor.

The choice depends on the processor and the sizes, never on a timing, so that ranks which repeat
one product get the same bits.
"""

from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F

# Multiply-adds. Below this, oneDNN's 15 us of set-up outweighs what it saves.
_WORTH_ONEDNN = 1 << 19


def linear(
    rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    is_large = rows.numel() * weight.shape[0] >= _WORTH_ONEDNN
    if is_large and rows.dtype is torch.float32 and rows.is_cpu and _prefers_onednn():
        # It takes a weight that is dense in either order, and copies any other rows.
        is_dense = weight.is_contiguous() or weight.t().is_contiguous()
        if is_dense and rows.ndim > 1 and rows.is_contiguous() and torch.backends.mkldnn.enabled:
            own = None if bias is None else bias.contiguous()
            product: torch.Tensor = torch.ops.mkldnn._linear_pointwise.default(
                rows, weight, own, "none", [], ""
            )
            return product
    return F.linear(rows, weight, bias)


@cache
def _prefers_onednn() -> bool:
    """torch's default is MKL, which leaves AVX-512 unused on processors that are not Intel's."""
    try:
        is_amd = "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    except OSError:
        return False
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_amd and has_avx512 and torch._C._has_mkldnn
