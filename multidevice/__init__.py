"""A global Fusion becomes one program for each rank, and runs."""

from shardfuse.launch.communicator import Communicator
from shardfuse.multidevice.sharding import DeviceMesh, Sharding, shard_tensor

__all__ = ["Communicator", "DeviceMesh", "Sharding", "shard_tensor"]
