"""shardfuse: write one single-device program, shard a few tensors, and run it on every rank."""

from shardfuse import ir, multidevice, plans, pytorch_utils, segmenter
from shardfuse.errors import ShardfuseError
from shardfuse.frontend.definition import FusionDefinition
from shardfuse.frontend.descriptor import compute_tensor_descriptor
from shardfuse.frontend.dtensors import execute_with_dtensors
from shardfuse.frontend.executor_cache import FusionExecutorCache
from shardfuse.frontend.fusion import Fusion, FusionGuard, ops, translate_fusion
from shardfuse.frontend.hand_scheduling import KernelExecutor, schedule
from shardfuse.frontend.lru_cache import LRUCache, LruFusionCache
from shardfuse.frontend.pytorch.compiled import compile, constrain
from shardfuse.frontend.pytorch.modules import full_state_dict, parallelize
from shardfuse.frontend.pytorch.sharded_tensor import ShardedTensor, from_local, shard
from shardfuse.frontend.pytorch.specs import P, Split
from shardfuse.frontend.pytorch.weights import load_safetensors, meta_parameters
from shardfuse.ir.domain import IterDomain, TensorDomain
from shardfuse.ir.dtypes import DataType
from shardfuse.ir.mesh import ParallelType
from shardfuse.ir.tensor_view import MemoryType, TensorView
from shardfuse.ir.values import Expr, Val
from shardfuse.multidevice import DeviceMesh
from shardfuse.multidevice.multi_device_executor import CommunicatorBackend
from shardfuse.multidevice.picture import show_sharding
from shardfuse.multidevice.plan import Plan
from shardfuse.multidevice.profiler import PythonProfiler
from shardfuse.multidevice.trace import trace

__version__ = "0.1.0"

__all__ = [
    "CommunicatorBackend",
    "DataType",
    "DeviceMesh",
    "Expr",
    "Fusion",
    "FusionDefinition",
    "FusionExecutorCache",
    "FusionGuard",
    "IterDomain",
    "KernelExecutor",
    "LRUCache",
    "LruFusionCache",
    "MemoryType",
    "P",
    "ParallelType",
    "Plan",
    "PythonProfiler",
    "ShardedTensor",
    "ShardfuseError",
    "Split",
    "TensorDomain",
    "TensorView",
    "Val",
    "compile",
    "compute_tensor_descriptor",
    "constrain",
    "execute_with_dtensors",
    "from_local",
    "full_state_dict",
    "ir",
    "load_safetensors",
    "meta_parameters",
    "multidevice",
    "ops",
    "parallelize",
    "plans",
    "pytorch_utils",
    "schedule",
    "segmenter",
    "shard",
    "show_sharding",
    "trace",
    "translate_fusion",
    "version",
]


def version() -> str:
    return __version__
