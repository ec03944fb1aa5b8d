"""The transport for NCCL and Gloo, with ranks as threads."""

import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from shardfuse.launch.control.flight_recorder import FlightRecorder, WatchedTransport
from shardfuse.launch.job import Job
from shardfuse.launch.rendezvous import serve_store
from shardfuse.launch.transport import Collective, Kind
from shardfuse.launch.transports.distributed import DistributedTransport, gloo_backends
from tests.nccl_rules import checked


class Spy:
    def __init__(self, backend, calls):
        self._backend, self._calls = backend, calls

    def __getattr__(self, name):
        self._calls.append(name)
        return getattr(self._backend, name)


@pytest.mark.parametrize("has_nccl_rules", [False, True])
def test_send_recv_has_only_the_real_messages(has_nccl_rules):
    """Ranks 0 and 1 swap, rank 2 keeps its own, and rank 3 has no part."""
    store, peers = dist.HashStore(), [1, 0, 2, None]

    def run(rank):
        make, calls = gloo_backends(Job("python", rank, 4, rank, 4), 60), []
        make = checked(make) if has_nccl_rules else make
        transport = DistributedTransport("gloo", rank, store, lambda *x: Spy(make(*x), calls), None)
        counts = tuple(3 * (peer == peers[rank]) for peer in range(4))
        collective = Collective(Kind.send_recv, (0, 1, 2, 3), None, None, counts, counts)
        for step in range(2):
            calls.clear()
            send, receive = torch.full([sum(counts)], rank + step / 2), torch.empty(sum(counts))
            transport.post(collective, send, receive)()
        posted = [name for name in calls if not name.endswith("coalescing")]
        return receive.tolist(), sorted(posted), transport

    with ThreadPoolExecutor(4) as pool:
        received, posted, _ = zip(*pool.map(run, range(4)), strict=True)
    assert received == ([1.5] * 3, [0.5] * 3, [2.5] * 3, [])
    assert posted == (["recv", "send"], ["recv", "send"], [], [])


def test_gloo_connects_while_its_rank_waits_in_the_store():
    """As when a rank posts, and goes on to make a team with one that waits for that post."""
    server = serve_store("127.0.0.1", 0, 20)

    def run(rank):
        store, ones = server.clone(), torch.ones(1)
        make = gloo_backends(Job("python", rank, 2, rank, 2), 20)
        transport = DistributedTransport("gloo", rank, store, make, None)
        time.sleep(0.2 * rank)
        wait = transport.post(Collective(Kind.all_reduce, (0, 1), reduction="sum"), ones[:0], ones)
        if rank == 0:
            store.wait(["reduced"])
        wait()
        store.set("reduced", "")
        return ones.item(), transport

    with ThreadPoolExecutor(2) as pool:
        assert [total for total, _ in pool.map(run, range(2))] == [2, 2]


def test_a_large_teams_keys_fit_the_store():
    store = serve_store("127.0.0.1", 0, 60)
    team, ones = tuple(range(4096)), torch.ones(1)

    def make(own_store, *_):
        own_store.add("key", 1)
        return SimpleNamespace(allreduce=lambda *_: None)

    transport = DistributedTransport("gloo", 0, store, make, None)
    transport.post(Collective(Kind.all_reduce, team, reduction="sum"), ones[:0], ones)
    assert store.num_keys() == 1


class QueuedWork:
    """As NCCL's: the wait returns at once, and the work holds its tensor."""

    def __init__(self, tensor, future, queries):
        self._tensor, self._future, self._queries = tensor, future, queries

    def wait(self):
        pass

    def is_completed(self):
        self._queries.append(self._future)
        return self._future.done()

    def get_future_result(self):
        return self._future


@pytest.mark.parametrize("is_capturing", [False, True])
def test_the_recorder_follows_a_queued_collective_without_its_work(monkeypatch, is_capturing):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: is_capturing)
    future, queries, recorder = torch.futures.Future(), [], FlightRecorder(is_watched=True)
    backend = SimpleNamespace(allreduce=lambda tensor, _: QueuedWork(tensor, future, queries))
    transport = DistributedTransport("nccl", 0, dist.HashStore(), lambda *_: backend, None)
    watched, ones = WatchedTransport(transport, recorder, str), torch.ones(1)
    collective = Collective(Kind.all_reduce, (0, 1), reduction="sum")
    watched.post(collective, torch.empty(0), ones)()
    watched.completer(collective, torch.empty(0))(ones)
    buffer = weakref.ref(ones)
    del ones
    assert buffer() is None
    expected = 0 if is_capturing else 2
    assert [is_done() for is_done, _ in recorder.queued] == [False] * expected
    future.set_result(0)
    assert [is_done() for is_done, _ in recorder.queued] == [True] * expected
    assert len(queries) == expected  # at the waits alone, and never in a capture
