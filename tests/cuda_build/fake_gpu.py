"""One rank of a GPU job on fake tensors. Only its launches and its transport are stand-ins."""

from collections import Counter
from contextlib import contextmanager
from functools import partial
from itertools import compress
from unittest import mock

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from shardfuse.codegen.cuda.schedule import schedule_cuda
from shardfuse.launch.communicator import Communicator
from shardfuse.launch.job import Job
from shardfuse.multidevice.execution import executor
from shardfuse.multidevice.execution.dry_run import _Echo
from shardfuse.options import read_options
from shardfuse.runtime.cuda.backend import gpu_of
from shardfuse.runtime.library import attention_kernels

GPU = torch.device("cuda", 0)


class _Rank(Communicator):
    name = "fake"

    def __init__(self, rank, size):
        super().__init__(Job("fake", rank, size, 0, 1), dist.HashStore(), read_options())
        self.control = _Echo(self._job, self._store, 1)

    def device(self):
        return GPU

    def transport(self, device, is_private=False):
        return self

    def post(self, collective, send, receive):
        return lambda: None


class _Backend:
    """It schedules and prints each CUDA kernel, and launches none."""

    device, capture = GPU, None

    def __init__(self):
        self._gpu = gpu_of(GPU)
        self.processors = self._gpu.multiprocessors

    def allocator(self, shape, dtype):
        return partial(torch.empty, shape, dtype=dtype, device=GPU)

    def bind(self, kernels, sizes):
        for kernel in kernels:
            kernel.cuda_source(schedule_cuda(kernel.nest, sizes, self._gpu).variant)
        return [lambda *arguments: None] * len(kernels)

    def routine(self, *call):
        return None


class Observer(TorchDispatchMode):
    """Makes every GPU tensor a fake one, and notes what runs on them outside a capture."""

    def __init__(self):
        super().__init__()
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)
        self.clear()

    def clear(self):
        self.calls, self.shapes, self.waits = [], set(), []

    def counts(self, word):
        return Counter(op.overloadpacket.__name__ for op, _ in self.calls if word in op.name())

    def stored_squares(self, side):
        """The shapes with two axes that long. An axis that only repeats takes no memory."""
        return [shape for shape in self.shapes if sum(n >= side for n in shape) > 1]

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        given, kwargs = tree_leaves((args, kwargs)), kwargs or {}
        is_capturing = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        if is_capturing or op.namespace == "prim":
            return op(*args, **kwargs)
        places = [x.device if isinstance(x, torch.Tensor) else x for x in given]
        if not any(isinstance(x, torch.device) and x.type == "cuda" for x in places):
            return op(*args, **kwargs)
        with self._fake:
            result = op(*args, **kwargs)
        made = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        self.calls.append((op, args))
        self.shapes.update(tuple(compress(x.shape, x.stride())) for x in made)
        crosses = len({x.device for x in (*given, *made) if isinstance(x, torch.Tensor)}) > 1
        if crosses and "copy" in op.name() and not (kwargs.get("non_blocking") or any(args[2:])):
            self.waits.append(op)
        return result


def _real_choice(question, choose=attention_kernels._torchs_choice):
    """torch answers only for real tensors. These few bytes are never read."""
    with _disable_current_modes():
        return choose(question)


@contextmanager
def on_a_fake_gpu(rank=0, size=1):
    """Reading a fake tensor's values raises, so whatever runs inside never waits for those."""
    backend = _Backend()
    with (
        _Rank(rank, size).as_instance(),
        mock.patch.object(executor, "cuda_backend", lambda *_: backend),
        mock.patch.object(executor, "refuse_fakes", lambda inputs: None),
        mock.patch.object(attention_kernels, "_torchs_choice", _real_choice),
        torch.autograd.set_multithreading_enabled(False),
        Observer() as observer,
    ):
        yield observer
