"""What each rank asks of the store must not grow with the job."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from shardfuse.launch.communicator import Communicator
from shardfuse.launch.control.channel import ControlChannel
from shardfuse.launch.job import Job
from shardfuse.launch.rendezvous import _new_attempt
from shardfuse.launch.transport import Collective, Kind
from shardfuse.options import read_options


class CountingStore(dist.Store):
    def __init__(self):
        super().__init__()
        self.load, self._store, self._lock = Counter(), dist.HashStore(), threading.Lock()

    def clone(self):
        return self

    def _ask(self, request, keys, *arguments):
        answer = getattr(self._store, request)(keys, *arguments)
        keys = keys if isinstance(keys, list) else [keys]
        read = [x for x in (answer if isinstance(answer, list) else [answer]) if type(x) is bytes]
        with self._lock:
            self.load.update(requests=1, keys=len(keys), bytes=sum(map(len, [*keys, *read])))
        return answer


for name in (
    *("set", "get", "add", "append", "compare_set", "delete_key"),
    *("wait", "check", "multi_get", "multi_set"),
):
    setattr(CountingStore, name, lambda self, *given, name=name: self._ask(name, *given))
CountingStore.deleteKey = CountingStore.delete_key  # the name under which C++ looks for it


def join(job, store):
    _new_attempt(job, store, 60)


def agree(job, store):
    assert ControlChannel(job, store, 60).exchange("a digest", "") == ["a digest"] * job.size


def first_all_reduce(job, store, is_private=False):
    communicator = Communicator(job, store, read_options({}))
    transport = communicator.transport(torch.device("cpu"), is_private)
    ones, everyone = torch.ones(1), tuple(range(job.size))
    transport.post(Collective(Kind.all_reduce, everyone, reduction="sum"), ones[:0], ones)()
    assert ones.item() == job.size
    return transport  # whose sockets the others may still need


def first_private_all_reduce(job, store):
    return first_all_reduce(job, store, is_private=True)


def load_for_each_rank(program, size):
    store = CountingStore()
    with ThreadPoolExecutor(size) as pool:
        list(
            pool.map(
                lambda rank: program(Job("torchrun", rank, size, rank, size), store), range(size)
            )
        )
    return {measure: total / size for measure, total in store.load.items()}


@pytest.mark.parametrize("program", [join, agree, first_all_reduce, first_private_all_reduce])
def test_the_load_is_linear_in_the_ranks(program):
    few, *larger = (load_for_each_rank(program, size) for size in (4, 12, 32))
    for many in larger:
        assert all(many[measure] <= 1.25 * few[measure] for measure in few), (few, many)


def test_requests_stay_linear_when_all_ranks_differ():
    def differ(job, store):
        heard = ControlChannel(job, store, 60).exchange(str(job.rank), "")
        assert heard == list(map(str, range(job.size)))

    few, many = (load_for_each_rank(differ, size) for size in (4, 32))
    assert many["keys"] <= few["keys"]


def test_a_transport_asks_nothing_until_its_first_post():
    store = CountingStore()
    communicator = Communicator(Job("torchrun", 0, 2, 0, 2), store, read_options({}))
    communicator.transport(torch.device("cpu"), is_private=True)
    assert not store.load
