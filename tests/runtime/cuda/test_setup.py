"""What a user is told when a part of the CUDA stack is missing or does not fit."""

import sys

import cupy
import pytest
import torch

from shardfuse import FusionDefinition
from shardfuse.codegen.cuda.schedule import Gpu
from shardfuse.errors import CompileError
from shardfuse.multidevice.execution.executor import Executor, default_backend
from shardfuse.options import read_options
from shardfuse.runtime.cuda.backend import CudaBackend, cuda_backend
from shardfuse.runtime.cuda.nvrtc import compile_cuda


def test_without_cupy_a_gpu_is_refused_and_the_cpu_does_not_stand_in(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr("shardfuse.runtime.cuda.backend.gpu_of", lambda device: Gpu())
    cuda_backend.cache_clear()
    with pytest.raises(CompileError, match=r"(?s)need CuPy.*'cuda1\d' extra"):
        default_backend(torch.device("cuda", 0), read_options())


def test_a_launch_asks_only_for_the_raw_stream_and_wraps_each_once(monkeypatch, tmp_path):
    handles, asked, streams = [0, 0x1230, 0x1230, 0, 0x1230], [], []

    def raw_stream(index):
        asked.append(index)
        return handles[len(streams)]

    def kernel(*arguments, shared_mem, stream):
        streams.append(stream)

    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", raw_stream, raising=False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: pytest.fail("it is slow"))
    monkeypatch.setattr("shardfuse.runtime.cuda.backend.gpu_of", lambda device: Gpu())
    monkeypatch.setattr(CudaBackend, "_load", lambda *arguments: kernel)
    backend = cuda_backend.__wrapped__(torch.device("cuda", 3), tmp_path)
    backend.device = torch.device("cpu")  # for its buffers
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.neg(fd.define_tensor([4])))
    executor = Executor(fd.fusion, choose_backend=lambda device, options: backend)
    for _ in handles:
        executor.run([torch.ones(4)])
    assert asked == [3] * len(handles)
    assert [stream.ptr for stream in streams] == handles
    assert len(set(map(id, streams))) == 2


def test_missing_nvrtc(monkeypatch):
    def fail():
        raise RuntimeError("libnvrtc.so.13: cannot open shared object file")

    monkeypatch.setattr(cupy.cuda.nvrtc, "getVersion", fail)
    with pytest.raises(CompileError, match=r"(?s)cannot load NVRTC: libnvrtc.*'cuda1\d' extra"):
        compile_cuda("", "sm_90")


def test_an_architecture_that_nvrtc_lacks():
    with pytest.raises(CompileError, match="cannot compile for sm_20; use"):
        compile_cuda("", "sm_20")


def test_a_driver_that_cannot_load_the_kernel(monkeypatch, tmp_path):
    """With no driver, CuPy fails to load any cubin; with one, it fails to load this one."""
    monkeypatch.setattr(
        "shardfuse.runtime.cuda.backend.compile_cuda",
        lambda text, architecture: type("Compiled", (), {"cubin": b"for another driver"}),
    )
    backend = CudaBackend(torch.device("cpu"), Gpu(), lambda: None, tmp_path)
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.neg(fd.define_tensor([4])))
    with pytest.raises(CompileError, match=r"(?s)cannot load.*driver must support CUDA 1\d"):
        Executor(fd.fusion, choose_backend=lambda device, options: backend).run([torch.ones(4)])
