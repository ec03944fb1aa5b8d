"""The private names of torch that checkpoints need. Check each at an upgrade.

They are slow to import, so nothing imports this before the first save or load.
"""

# Every checkpoint's metadata names this class, so torch cannot drop it.
from torch.distributed.checkpoint.filesystem import _StorageInfo as StorageInfo
