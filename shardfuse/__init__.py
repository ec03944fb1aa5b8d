"""shardfuse: write one single-device program, shard a few tensors, and run it on every rank."""

from shardfuse import ir, multidevice, segmenter
from shardfuse.errors import ShardfuseError
from shardfuse.frontend.definition import Fusion, FusionDefinition, FusionExecutorCache
from shardfuse.ir.domain import IterDomain, TensorDomain
from shardfuse.ir.dtypes import DataType
from shardfuse.ir.mesh import ParallelType
from shardfuse.ir.tensor_view import TensorView
from shardfuse.ir.values import Expr, Val
from shardfuse.multidevice import DeviceMesh
from shardfuse.multidevice.plan import Plan

__version__ = "0.1.0"

__all__ = [
    "DataType",
    "DeviceMesh",
    "Expr",
    "Fusion",
    "FusionDefinition",
    "FusionExecutorCache",
    "IterDomain",
    "ParallelType",
    "Plan",
    "ShardfuseError",
    "TensorDomain",
    "TensorView",
    "Val",
    "ir",
    "multidevice",
    "segmenter",
    "version",
]


def version() -> str:
    return __version__
