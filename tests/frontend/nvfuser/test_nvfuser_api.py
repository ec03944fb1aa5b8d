"""The module-level names of nvFuser's front end, and the methods of a definition beside its ops."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shardfuse as nvfuser
from shardfuse import DataType, DeviceMesh, FusionDefinition, ParallelType, ShardfuseError
from shardfuse.errors import DefinitionError, OptionError
from shardfuse.multidevice import MultiDeviceExecutor, MultiDeviceExecutorParams
from shardfuse.pytorch_utils import (
    python_scalar_to_nvfuser_dtype,
    retry_on_oom_or_skip_test,
    torch_dtype_to_nvfuser_dtype,
)
from tests.programs import shard

X = torch.randn(4, 6)


def scaled(factor=2.0, axis=None):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        fd.add_output(fd.ops.mul(x, factor))
        if axis is not None:
            shard(x, DeviceMesh([0]), axis)
    return fd


def test_ops_record_into_the_innermost_fusion_of_their_thread():
    with FusionDefinition() as outer:
        with FusionDefinition() as inner:
            nvfuser.ops.iota(1)
        with nvfuser.FusionGuard(bare := nvfuser.Fusion()):
            bare.add_output(nvfuser.ops.iota(2))
        guard = nvfuser.FusionGuard(inner.fusion)
        nvfuser.ops.iota(3)
        del guard
        nvfuser.ops.iota(4)
        with ThreadPoolExecutor(1) as pool, pytest.raises(DefinitionError, match="no fusion"):
            pool.submit(nvfuser.ops.iota, 5).result()
    lengths = [[e.output(0).extents for e in f.recorded] for f in (inner.fusion, outer.fusion)]
    assert lengths == [[(1,), (3,)], [(4,)]]
    assert nvfuser.FusionExecutorCache(bare).execute([])[0].tolist() == [0, 1]
    with pytest.raises(DefinitionError, match=r"test_nvfuser_api.py.*with FusionDefinition"):
        nvfuser.ops.iota(6)


def test_fusions_compare_by_structure():
    with FusionDefinition(beside=scaled().fusion) as renamed:
        x = renamed.define_tensor([-1, -1])
        renamed.ops.exp(x)
        renamed.add_output(renamed.ops.mul(x, 2.0))
    assert renamed.fusion == scaled().fusion and renamed.fusion != "a fusion"
    others = [scaled(), scaled(3.0), scaled(axis=0), scaled(axis=1), renamed]
    assert len({fd.fusion for fd in others}) == 4
    assert "exp(" in renamed.fusion.print_math(from_outputs_only=False)
    assert "exp(" not in renamed.fusion.print_math()
    renamed.ops.add(x, renamed.ops.iota(5))  # unused, but its sizes are still checked
    assert renamed.fusion != scaled().fusion


@pytest.mark.parametrize(
    ("sizes", "strides", "contiguity", "order"),
    [
        ([], [], [], []),
        ([2, 3, 4], [12, 4, 1], [True, True, True], [2, 1, 0]),
        ([2, 3, 4], [1, 16, 2], [False, True, True], [0, 2, 1]),
        ([2, 1, 3], [3, 1, 1], [True, None, True], [2, 1, 0]),
        ([2, 5, 3], [1, 0, 4], [False, None, True], [0, 1, 2]),
        ([4], [2], [False], [0]),
    ],
)
def test_compute_tensor_descriptor(sizes, strides, contiguity, order):
    assert nvfuser.compute_tensor_descriptor(sizes, strides) == (contiguity, order)


@pytest.mark.parametrize(("strides", "message"), [([1], "1 entries"), ([-3, 1], "negative")])
def test_bad_strides(strides, message):
    with pytest.raises(DefinitionError, match=message):
        nvfuser.compute_tensor_descriptor([2, 3], strides)


def test_expanded_axes_are_declared_in_memory_order():
    fd = FusionDefinition()
    for tensor, expanded in [
        (fd.define_tensor([-1, 1, 4], [None, None, True]), [True, False, False]),
        (fd.define_tensor([2, 3, 4], [None, True, True], stride_order=[0, 2, 1]), [0, 1, 0]),
        (fd.define_tensor([2, 3], [1, 0]), [False, True]),
        (fd.from_pytorch(torch.ones(3).expand(1, 2, 3)), [False, True, False]),
        (fd.define_tensor([-1, 1], True), [False, False]),
    ]:
        assert [axis.expanded for axis in tensor.axes] == expanded


def test_a_cache_shares_among_equal_definitions_only():
    cache, definitions = nvfuser.LRUCache(2), [scaled(), scaled(), scaled(axis=0), scaled(axis=1)]
    for fd in definitions:
        assert not hasattr(fd, "fec")
        fd.fec = cache.cache_compile(fd.fusion)
        del fd._fusion
        assert torch.equal(fd.execute([X])[0], X * 2)
    assert definitions[0].fec is definitions[1].fec and len({fd.fec for fd in definitions}) == 3
    assert cache.num_fusions() == 2 and "Lookups: 4\nCache Hits: 1" in cache.stats()
    assert cache.cache_compile(definitions[2].fusion) is definitions[2].fec
    assert cache.cache_compile(definitions[0].fusion) is not definitions[0].fec
    assert cache.cache_compile(definitions[2].fusion) is definitions[2].fec
    assert nvfuser.translate_fusion(definitions[0].fec.fusion()) == repr(scaled())
    with pytest.raises(OptionError, match="1 or more"):
        nvfuser.LRUCache(0)


def test_edits_stay_out_of_the_cache():
    define = nvfuser.LruFusionCache(max_fusions=4)(scaled)
    edited, other = define(), define(factor=2.0)
    assert edited.fec is other.fec and define.num_fusions() == 1
    edited.add_output(edited.fusion.inputs()[0])
    assert [len(fd.execute([X])) for fd in (edited, other, define())] == [2, 1, 1]
    other.fec.fusion().add_output(other.fec.fusion().inputs()[0])
    assert len(define().execute([X])) == 1
    with pytest.raises(TypeError, match="return its FusionDefinition"):
        nvfuser.LruFusionCache()(lambda: None)()


def test_validate():
    fd = scaled()
    assert torch.equal(fd.validate([X])[0], X * 2)
    assert len(fd.validate([X], [X * 2 + 1e-6], "cpu", _enable_options=["fast_math"])) == 1
    with pytest.raises(ShardfuseError, match="output 0 differs"):
        fd.validate([X], [X * 2.01])
    with pytest.raises(ShardfuseError, match="2 references"):
        fd.validate([X], [X, X])


def test_validate_checks_updates_in_place(monkeypatch):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        fd.add_output(fd.ops.mul(x, 2.0), x)
    given = X.clone()
    assert fd.validate([given]) == [] and torch.equal(given, X * 2)
    monkeypatch.setattr(fd, "execute", lambda inputs, device: [])
    with pytest.raises(ShardfuseError, match="updated input 0 differs"):
        fd.validate([given])


def test_what_was_compiled_can_be_read():
    fd = scaled()
    assert "__global__" in fd.fusion.print_kernel()
    fd.execute([X], _disable_options=["fma"])
    assert fd.fec.is_compiled([X + 1])
    assert not any(fd.fec.is_compiled(inputs) for inputs in ([X.t()], [X[1:]], [], [[{}]]))
    assert fd.fec.get_cuda_kernel([X]) == fd.explain([X]).kernels[0].cuda_source
    assert all(part in fd.fec.get_scheduled_ir([X]) for part in ("mul(", "LaunchKernel"))


def test_kernels_print_without_inputs_or_the_other_ranks():
    with FusionDefinition() as fd:
        x, y = fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1])
        fd.add_output(fd.ops.sum(fd.ops.reshape(fd.ops.add(x, y), [x.size(0), 7, -1]), [0]))
        shard(x, DeviceMesh([5, 2, 3]), 0)
    assert "shardfuse_reduction" in fd.fusion.print_kernel()


def test_a_mesh_dimension_of_one_rank_still_shards_an_axis():
    with FusionDefinition() as fd:
        x, weight = fd.define_tensor([-1, 6]), fd.define_tensor([-1, 6])
        fd.add_output(product := fd.ops.linear(x, weight))
        fd.add_output(fd.ops.sum(product, [1]))
        shard(x, mesh := DeviceMesh([[0]]), 0)
        shard(weight, mesh, None, 0)
    fd.execute([X, X])
    along = (ParallelType.mesh_y, ParallelType.mesh_x, ParallelType.mesh_z)
    axes = [list(map(output.axis_sharded_on, along)) for output in fd.fec.get_output_shardings()]
    assert axes == [[0, 1, -1], [0, -1, -1]]


def test_the_profiler_measures_the_latest_call():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        fd.add_output(fd.ops.sum(fd.ops.linear(x, x), [1]))
    with nvfuser.PythonProfiler() as prof:
        with pytest.raises(ShardfuseError, match="nothing was profiled"):
            _ = prof.profile
        fd.execute([X])
        assert prof.profile.compile_time_ms > 0
        torch.testing.assert_close(fd.execute([X])[0], (X @ X.t()).sum(1))
    profile = prof.profile
    assert [
        (k.segment_id, k.scheduler, k.name, k.input_bytes, k.output_bytes)
        for k in profile.kernel_profiles
    ] == [(0, "expr_eval", "linear", 192, 64), (1, "reduction", "sum", 64, 16)]
    assert profile.segments == 2 and profile.compile_time_ms == 0
    assert 0 < profile.kernel_profiles[0].time_ms < profile.kernel_time_ms < profile.host_time_ms
    fd.execute([X])
    assert prof.profile is profile


def test_multi_device_executor_runs_a_copy():
    fd, params = scaled(axis=0), MultiDeviceExecutorParams()
    params.backend_type = nvfuser.CommunicatorBackend.cuda
    executor = MultiDeviceExecutor(fd.fusion, params)
    fd.add_output(fd.fusion.inputs()[0])
    assert "LaunchKernel" in str(executor)
    torch.testing.assert_close(executor.run([X]), [X * 2])
    params.number_of_streams = 0
    with pytest.raises(OptionError, match="number_of_streams"):
        MultiDeviceExecutor(fd.fusion, params)
    with pytest.raises(TypeError, match="backend_type must be a CommunicatorBackend"):
        MultiDeviceExecutor(fd.fusion, MultiDeviceExecutorParams("nccl"))


@pytest.mark.parametrize(
    "use",
    [
        lambda fd: fd.sched,
        lambda fd: fd.manual_execute([X]),
        lambda fd: nvfuser.schedule.inline_most(),
        lambda fd: nvfuser.KernelExecutor(),
    ],
)
def test_hand_scheduling_is_refused(use):
    with pytest.raises(ShardfuseError, match="hand scheduling of one GPU is out of scope"):
        use(scaled())


def test_dtype_helpers():
    dtypes = map(torch_dtype_to_nvfuser_dtype, (torch.int64, torch.bfloat16, bool, complex))
    assert [dtype.name for dtype in dtypes] == ["Int", "BFloat16", "Bool", "ComplexDouble"]
    expected = [DataType.Bool, DataType.Int, DataType.Double, DataType.ComplexDouble]
    assert list(map(python_scalar_to_nvfuser_dtype, (True, 1, 1.0, 1j))) == expected
    for convert in (torch_dtype_to_nvfuser_dtype, python_scalar_to_nvfuser_dtype):
        with pytest.raises(TypeError, match="has no DataType"):
            convert("float")


def test_a_test_that_runs_out_of_memory_gets_one_more_try():
    @retry_on_oom_or_skip_test
    def hungry(failures):
        if failures and failures.pop():
            raise torch.OutOfMemoryError("planted")
        return "done"

    assert hungry([True]) == "done"
    with pytest.raises(pytest.skip.Exception, match="planted"):
        hungry([True, True])


def test_importing_loads_neither_pytest_nor_dtensor():
    heavy = "{'pytest', 'torch.distributed.tensor'}"
    code = f"import sys, shardfuse.pytorch_utils; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
