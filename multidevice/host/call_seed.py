"""The seed of a call's random numbers: rank 0's draw, whatever the other ranks' generators hold."""

import torch

from shardfuse.launch.communicator import Communicator
from shardfuse.runtime.seeds import draw_seed


class CallSeed:
    """Kernels read `tensor`, as a CUDA graph follows a tensor's contents and not a number.

    If the host needs it too, it travels between the hosts, so that none waits for its GPU.
    """

    def __init__(
        self, communicator: Communicator, device: torch.device, is_shared: bool, is_for_host: bool
    ) -> None:
        self.number = 0
        with torch.inference_mode(False):  # later calls write it, in any mode
            self.tensor = torch.empty((), dtype=torch.int64, device=device)
            self._carrier = torch.empty(
                1, dtype=torch.int64, device="cpu" if is_for_host else device
            )
        self._communicator = communicator
        self._is_shared, self._is_for_host = is_shared, is_for_host

    def renew(self) -> None:
        # Every rank draws, so that generators that were in step stay so.
        job = self._communicator
        self._carrier.fill_(job.draw(draw_seed))
        if self._is_shared:
            job.broadcast(self._carrier, tuple(range(job.size())), "for a random seed")
        if self._is_for_host:
            self.tensor.fill_(number := int(self._carrier))
            self.number = number
        else:
            self.tensor.copy_(self._carrier.view(()))
