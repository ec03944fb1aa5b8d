"""A global Fusion becomes one program for each rank, and runs."""

from shardfuse.launch.communicator import Communicator
from shardfuse.multidevice.execution.multi_device_executor import (
    MultiDeviceExecutor,
    MultiDeviceExecutorParams,
)
from shardfuse.multidevice.execution.sharding import DeviceMesh, Sharding, shard_tensor

__all__ = [
    "Communicator",
    "DeviceMesh",
    "MultiDeviceExecutor",
    "MultiDeviceExecutorParams",
    "Sharding",
    "shard_tensor",
]
