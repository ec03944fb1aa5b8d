"""Runs one collective on torch tensors, packing and unpacking only where memory order needs it."""

from collections.abc import Callable, Sequence

import torch

from shardfuse.launch.control.flight_recorder import WatchedTransport
from shardfuse.launch.transport import Kind
from shardfuse.multidevice.host.staging import Staging
from shardfuse.multidevice.resharding.communication import Transfer
from shardfuse.runtime.kernels.kernel import Backend

IN_PLACE = (Kind.all_reduce, Kind.reduce, Kind.broadcast)


class Exchange:
    """A Transfer with its buffers worked out. A shape of None is a side that the rank is not on."""

    def __init__(
        self,
        transfer: Transfer,
        shapes: tuple[Sequence[int] | None, Sequence[int] | None],
        dtype: torch.dtype,
        backend: Backend,
        transport: WatchedTransport,
        may_overwrite: bool,
    ) -> None:
        self._transfer = transfer
        self._shape = None if shapes[1] is None else tuple(shapes[1])
        self._sent = Staging(transfer.sent, shapes[0])
        self._received = Staging(transfer.received, shapes[1])
        self._nothing = backend.allocator((0,), dtype)()
        self._new_send = backend.allocator((self._sent.count,), dtype)
        self._new_receive = backend.allocator((self._received.count,), dtype)
        self._new_shard = backend.allocator(self._shape or (), dtype)
        self._transport = transport
        self._may_overwrite = may_overwrite
        is_plain = self._sent.is_direct and dtype is not torch.bool and not dtype.is_complex
        collective = transfer.collective
        is_in_place = collective.kind is Kind.all_reduce and is_plain and may_overwrite
        # The commonest collective, and the one whose latency counts most.
        self._reduce_at_once = None
        if is_in_place and not collective.is_overlapped:
            self._reduce_at_once = transport.completer(collective, self._nothing)

    def post(self, source: torch.Tensor | None) -> Callable[[], torch.Tensor | None]:
        """Starts the collective. The result waits for it, and returns this rank's new shard.

        Only the order of the source's elements counts, not its shape.
        """
        shape = self._shape
        if self._reduce_at_once is not None and source is not None and source.is_contiguous():
            self._reduce_at_once(source)
            return lambda: source if source.shape == shape else source.view(shape or ())
        collective = self._transfer.collective
        if self._transfer.is_empty:
            return lambda: None if shape is None else self._new_shard()
        if source is not None and self._sent.is_direct and source.is_contiguous():
            send = source.view(-1)
        else:
            send = self._new_send()
            if source is None or self._sent.has_padding:
                send.zero_()
            if source is not None:
                self._sent.pack(source, send)
        if collective.kind in IN_PLACE:
            is_ours = source is None or self._may_overwrite or send.data_ptr() != source.data_ptr()
            send, receive = self._nothing, send if is_ours else self._new_send().copy_(send)
        else:
            receive = self._new_receive()
        buffers = map(_reducible, (send, receive)) if collective.reduction else (send, receive)
        wait = self._transport.post(collective, *buffers)

        def finish(held_until_now: torch.Tensor = send) -> torch.Tensor | None:
            wait()
            if shape is None:
                return None
            if self._received.is_direct:
                return receive.view(shape)
            shard = self._new_shard()
            self._received.unpack(receive, shard)
            return shard

        return finish


def _reducible(buffer: torch.Tensor) -> torch.Tensor:
    """The libraries disagree on bools and complex numbers, and agree on bytes and on parts."""
    if buffer.is_complex():  # which are only ever summed
        return torch.view_as_real(buffer).view(-1)
    return buffer.view(torch.uint8) if buffer.dtype is torch.bool else buffer
