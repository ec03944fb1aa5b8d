"""Gloo, held to NCCL's stricter rules, so that CPU ranks show what would fail on GPUs.

- Ranks match in order, with no tags, and must agree on the call, its root, its op and its dtype.
- What one rank sends to another is exactly as long as what that one receives.
- Buffers are contiguous and of a dtype that NCCL has; no bitwise reduction, no sum of bools.
- Point-to-point messages come as one batch: there is no lone send or recv. A team's first call
  needs every member, which a batch need not have.
- A post returns only once all that it talks to have reached it, so all teams share one order.
- Work is asynchronous: until `wait()`, results hold garbage and inputs must stay as they are.
"""

import json
from collections import Counter
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist

DTYPES = {torch.uint8, torch.int8, torch.int32, torch.int64, torch.uint64, torch.bool}
DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
OPS = ("SUM", "PRODUCT", "MIN", "MAX")


class BrokenRule(AssertionError):
    pass


def checked(make_backend, patience=60):
    """Wraps one rank's maker of backends."""
    rank = SimpleNamespace(unfinished=0, calls=0)

    def make(store, position, team):
        gloo = make_backend(store, position, team)
        return CheckedBackend(
            gloo, dist.PrefixStore("rules", store), position, team, rank, patience
        )

    make.rank = rank
    return make


class CheckedBackend:
    supports_coalescing = True

    def __init__(self, gloo, store, position, team, rank, patience):
        self._gloo, self._store, self._position, self._team = gloo, store, position, team
        self._rank, self._patience, self._calls = rank, timedelta(seconds=patience), 0
        self._batch, self._batches_with = None, Counter()

    def allreduce(self, tensor, op):
        everyone = [tensor.numel()] * len(self._team)
        return self._post("allreduce", (tensor, op), [tensor], [tensor], everyone, everyone, op=op)

    def reduce(self, tensor, root, op):
        counts = self._rooted(root, tensor.numel(), [tensor.numel()] * len(self._team))
        return self._post("reduce", (tensor, root, op), [tensor], [tensor], *counts, root, op)

    def broadcast(self, tensor, root):
        counts = self._rooted(root, tensor.numel(), [tensor.numel()] * len(self._team))[::-1]
        return self._post("broadcast", (tensor, root), [tensor], [tensor], *counts, root)

    def _allgather_base(self, output, given):
        counts = [given.numel()] * len(self._team), self._equal_pieces(output)
        return self._post("_allgather_base", (output, given), [given], [output], *counts)

    def _reduce_scatter_base(self, output, given, options):
        counts = self._equal_pieces(given), [output.numel()] * len(self._team)
        arguments, op = (output, given, options), options.reduceOp
        return self._post("_reduce_scatter_base", arguments, [given], [output], *counts, op=op)

    def gather(self, outputs, given, options):
        pieces, root = outputs[0] if outputs else [], options.rootRank
        counts = self._rooted(root, given[0].numel(), [piece.numel() for piece in pieces])
        return self._post("gather", (outputs, given, options), given, pieces, *counts, root)

    def scatter(self, outputs, given, options):
        pieces, root = given[0] if given else [], options.rootRank
        counts = self._rooted(root, outputs[0].numel(), [piece.numel() for piece in pieces])[::-1]
        return self._post("scatter", (outputs, given, options), pieces, outputs, *counts, root)

    def alltoall_base(self, output, given, receives, sends, options):
        arguments = (output, given, receives, sends, options)
        return self._post("alltoall_base", arguments, [given], [output], sends, receives)

    def _start_coalescing(self):
        self._batch = []

    def send(self, tensors, peer, tag):
        self._add("send", *tensors, peer)

    def recv(self, tensors, peer, tag):
        self._add("recv", *tensors, peer)

    def _end_coalescing(self):
        batch, self._batch = self._batch, None
        if not self._calls:
            raise BrokenRule("a batch is the team's first call, which some member may miss")
        self._check_buffers("batch", [tensor for _, tensor, _ in batch])

        def sizes(side, peer):
            return [x.nbytes for name, x, other in batch if (name, other) == (side, peer)]

        expected = {}
        for peer in sorted({peer for *_, peer in batch}):
            self._batches_with[peer] += 1
            key = f"{self._calls}/batch {self._batches_with[peer]}/{{}} with {{}}".format
            sent, received = sizes("send", peer), sizes("recv", peer)
            self._store.set(key(self._position, peer), json.dumps([sent, received]))
            expected[key(peer, self._position)] = [received, sent]
        if (found := self._read(list(expected), "a batch")) != list(expected.values()):
            raise BrokenRule(f"a batch: sizes differ; the peers have {found}, not {expected}")
        sides = ([x for name, x, _ in batch if name == side] for side in ("send", "recv"))
        works = [getattr(self._gloo, name)([tensor], peer, 0) for name, tensor, peer in batch]
        return _Work(works, *sides, self._rank)

    def _add(self, name, tensor, peer):
        if self._batch is None:
            raise BrokenRule("a lone send or recv can deadlock; exchange in one batch")
        self._batch.append((name, tensor, peer))

    def shutdown(self):
        self._gloo.shutdown()

    def _equal_pieces(self, buffer):
        return [buffer.numel() / len(self._team)] * len(self._team)

    def _rooted(self, root, own, at_root):
        """What goes towards the root from here, and what the root has of each member."""
        nothing = [0] * len(self._team)
        towards = [own * (position == root) for position in range(len(self._team))]
        return towards, at_root if self._position == root else nothing

    def _post(self, name, arguments, inputs, outputs, sends, receives, root=None, op=None):
        buffers = [*inputs, *outputs]
        op_name = (
            None if op is None else next((n for n in OPS if op == getattr(dist.ReduceOp, n)), "")
        )
        dtype = self._check_buffers(name, buffers)
        if op_name == "" or (dtype is torch.bool and op_name == "SUM"):
            raise BrokenRule(f"{name}: NCCL has no such reduction of {dtype}")
        self._match([name, str(dtype), root, op_name], sends, receives)
        return _Work([getattr(self._gloo, name)(*arguments)], inputs, outputs, self._rank)

    def _check_buffers(self, name, buffers):
        if not all(buffer.is_contiguous() for buffer in buffers):
            raise BrokenRule(f"{name}: a buffer is not contiguous")
        dtype = buffers[0].dtype
        if dtype not in DTYPES or any(buffer.dtype != dtype for buffer in buffers):
            raise BrokenRule(f"{name}: NCCL does not take the dtypes {[b.dtype for b in buffers]}")
        return dtype

    def _read(self, keys, call):
        try:
            self._store.wait(keys, self._patience)
        except RuntimeError:
            raise BrokenRule(f"{call}: {self._team} do not reach it in the same order") from None
        return list(map(json.loads, self._store.multi_get(keys)))

    def _match(self, call, sends, receives):
        self._calls += 1
        keys = [f"{self._calls}/{position}" for position in range(len(self._team))]
        self._store.set(keys[self._position], json.dumps([call, sends, receives]))
        calls, sent, received = zip(*self._read(keys, call), strict=True)
        if any(other != call for other in calls):
            raise BrokenRule(f"calls that match in order differ: {calls}")
        if [list(column) for column in zip(*sent, strict=True)] != list(received):
            raise BrokenRule(f"{call}: sizes differ; sent {sent}, received {received}")


class _Work:
    """Gloo runs at the post, in the posts' order, and the results are held back until the wait."""

    def __init__(self, works, inputs, outputs, rank):
        for work in works:
            work.wait()
        rank.calls += 1
        rank.unfinished += 1
        self._rank = rank
        self._buffers, self._outputs = [*inputs, *outputs], outputs
        self._results = [output.clone() for output in outputs]
        for output in outputs:
            output.fill_(77)
        self._in_flight = [_bytes(buffer) for buffer in self._buffers]

    def wait(self):
        if [_bytes(buffer) for buffer in self._buffers] != self._in_flight:
            raise BrokenRule("a buffer was written while its collective was in flight")
        for buffer, result in zip(self._outputs, self._results, strict=True):
            buffer.copy_(result)
        self._rank.unfinished -= 1


def _bytes(buffer):
    return bytes(buffer.clone().untyped_storage())
