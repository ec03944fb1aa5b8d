"""shardfuse: write one single-device program, shard a few tensors, and run it on every rank."""

from shardfuse import ir, multidevice, plans, pytorch_utils, segmenter
from shardfuse.errors import ShardfuseError
from shardfuse.frontend.nvfuser.definition import FusionDefinition
from shardfuse.frontend.nvfuser.descriptor import compute_tensor_descriptor
from shardfuse.frontend.nvfuser.dtensors import execute_with_dtensors
from shardfuse.frontend.nvfuser.executor_cache import FusionExecutorCache
from shardfuse.frontend.nvfuser.fusion import Fusion, FusionGuard, ops, translate_fusion
from shardfuse.frontend.nvfuser.hand_scheduling import KernelExecutor, schedule
from shardfuse.frontend.nvfuser.lru_cache import LRUCache, LruFusionCache
from shardfuse.frontend.pytorch.api.compiled import compile, constrain
from shardfuse.frontend.pytorch.api.modules import full_state_dict, parallelize
from shardfuse.frontend.pytorch.api.pretrained import from_pretrained
from shardfuse.frontend.pytorch.autoplan.search import AutoPlan, autoplan
from shardfuse.frontend.pytorch.files.checkpoints import (
    has_checkpoint,
    load_checkpoint,
    save_checkpoint,
)
from shardfuse.frontend.pytorch.files.weights import load_safetensors, meta_parameters
from shardfuse.frontend.pytorch.lowering.factor_rules import register_factors
from shardfuse.frontend.pytorch.specs import P, Split
from shardfuse.frontend.pytorch.tensor.sharded_tensor import ShardedTensor, from_local, shard
from shardfuse.ir.dtypes import DataType
from shardfuse.ir.graph.domain import IterDomain, TensorDomain
from shardfuse.ir.graph.tensor_view import MemoryType, TensorView
from shardfuse.ir.graph.values import Expr, Val
from shardfuse.ir.mesh import ParallelType
from shardfuse.multidevice import DeviceMesh
from shardfuse.multidevice.cluster import Cluster
from shardfuse.multidevice.diagnostics.estimate import Estimate
from shardfuse.multidevice.diagnostics.explain import Plan
from shardfuse.multidevice.diagnostics.picture import show_sharding
from shardfuse.multidevice.diagnostics.profiler import PythonProfiler
from shardfuse.multidevice.diagnostics.trace import trace
from shardfuse.multidevice.execution.multi_device_executor import CommunicatorBackend

__version__ = "0.1.0"

__all__ = [
    "AutoPlan",
    "Cluster",
    "CommunicatorBackend",
    "DataType",
    "DeviceMesh",
    "Estimate",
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
    "autoplan",
    "compile",
    "compute_tensor_descriptor",
    "constrain",
    "execute_with_dtensors",
    "from_local",
    "from_pretrained",
    "full_state_dict",
    "has_checkpoint",
    "ir",
    "load_checkpoint",
    "load_safetensors",
    "meta_parameters",
    "multidevice",
    "ops",
    "parallelize",
    "plans",
    "pytorch_utils",
    "register_factors",
    "save_checkpoint",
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
