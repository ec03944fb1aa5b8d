import pytest
import torch

from shardfuse import DeviceMesh, FusionDefinition
from shardfuse.errors import OptionError
from shardfuse.multidevice.executor import Executor
from shardfuse.multidevice.simulator import simulate
from shardfuse.options import DUMPS, read_options
from tests.programs import shard


def test_flags_take_spaces_any_case_and_arguments():
    options = read_options(
        {
            "NVFUSER_DUMP": " Host_IR , cuda_kernel(a,b),,fusion_ir ",
            "NVFUSER_ENABLE": "id_model_extra_validation",
            "SHARDFUSE_TRANSPORT": " Gloo ",
            "SHARDFUSE_TIMEOUT": " 2.5 ",
        }
    )
    assert options.dumps == {"host_ir", "cuda_kernel", "fusion_ir"}
    assert (options.transport, options.timeout) == ("gloo", 2.5)


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("NVFUSER_DUMP", "hostir", "'hostir'. Did you mean 'host_ir'.*cpu_kernel"),
        ("NVFUSER_DISABLE", "everything", "Use one of: .*infer_contiguity"),
        ("SHARDFUSE_TRANSPORT", "ucc", "Use one of: nccl, mpi, gloo"),
        ("SHARDFUSE_TIMEOUT", "soon", "give seconds"),
        ("SHARDFUSE_TIMEOUT", "-1", "give seconds"),
        ("CXX", "'g++", "quote"),
    ],
)
def test_bad_flag(flag, value, message):
    with pytest.raises(OptionError, match=f"{flag}.*{message}"):
        read_options({flag: value})


def run_row_sums():
    with FusionDefinition() as fd:
        x = fd.define_tensor([12, 7])
        fd.add_output(fd.ops.sum(fd.ops.exp(x), [0]))
        shard(x, DeviceMesh(range(3)), 0)
    simulate(3, lambda communicator: Executor(fd.fusion, communicator).run([torch.ones(4, 7)]))


def test_unknown_dump_raises_on_execute(monkeypatch):
    monkeypatch.setenv("NVFUSER_DUMP", "kernel")
    with pytest.raises(OptionError, match="NVFUSER_DUMP: unknown name 'kernel'"):
        run_row_sums()


EXPECTED = {
    "fusion_ir_original": ["%kernel_math {", "T1_l_float[iS2{12}, iS3{7}]\n   = exp("],
    "fusion_ir": ["T2_g_float[rdeviceIdx.x10{3}, rS11{4}, iS5{7}] (DeviceMesh{0 1 2})"],
    "segmenter_logging": [
        "{T1=exp} + {T3=sum} by acyclic: merged",
        "refused: a resharding stays alone",
        "by taking the whole fusion: merged",
    ],
    "segmented_fusion": [
        "T0_g_float[ideviceIdx.x6{3}, iS7{4}, iS1{7}] (DeviceMesh{0 1 2})",
        "Outer split: iS0{12} by factor 3 -> ideviceIdx.x6{3}, iS7{4}",
        "Outer split: iS2{12} by factor 3 -> ideviceIdx.x8{3}, iS9{4}",
        "e{ compute{",
        "g{(communication)",
    ],
    "host_ir": ["LaunchKernel(scheduler=reduction", "(type=all_reduce, team=(0 1 2)", "Wait"],
    "communication": ["type=all_reduce", "28 bytes in, 28 bytes out", "test_options.py:"],
    "cuda_kernel": ['extern "C" __global__ void'],
    "cpu_kernel": ["#pragma omp simd"],
}


@pytest.mark.parametrize("name", DUMPS)
def test_dump(monkeypatch, capsys, name):
    monkeypatch.setenv("NVFUSER_DUMP", name)
    run_row_sums()
    output = capsys.readouterr().out
    assert f"===== {name} (rank 0) =====" in output
    assert output.count("=====") == 2 * output.count(f"===== {name} ")
    for text in EXPECTED[name]:
        assert text in output
