"""`save_pretrained` for a parallelized model of transformers'."""

from __future__ import annotations

from typing import Any

import torch

from shardfuse.frontend.pytorch.tensor.sharded_tensor import ShardedTensor
from shardfuse.launch.communicator import Communicator


def save_pretrained(module: Any, path: Any, **options: Any) -> None:
    """Every rank calls it."""
    job, state = Communicator.instance(), module.state_dict(keep_vars=True)
    with torch.no_grad():
        distinct = {id(x): x for x in state.values()}
        wholes = {n: x.full() if isinstance(x, ShardedTensor) else x for n, x in distinct.items()}
    if job.rank() == 0:
        whole_state = {name: wholes[id(x)] for name, x in state.items()}
        type(module).save_pretrained(module, path, state_dict=whole_state, **options)
    job.barrier()
