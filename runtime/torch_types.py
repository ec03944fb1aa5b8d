"""DataTypes as torch's dtypes, and back."""

import torch

from shardfuse.ir.dtypes import DataType

TORCH_DTYPES = {
    DataType.Double: torch.float64,
    DataType.Float: torch.float32,
    DataType.Half: torch.float16,
    DataType.BFloat16: torch.bfloat16,
    DataType.Index: torch.int64,
    DataType.Int: torch.int64,
    DataType.Int32: torch.int32,
    DataType.UInt64: torch.uint64,
    DataType.Bool: torch.bool,
}
DATA_TYPES = {torch_dtype: dtype for dtype, torch_dtype in TORCH_DTYPES.items()}
