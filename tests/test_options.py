import re

import pytest
import torch

from shardfuse import DeviceMesh, FusionDefinition
from shardfuse.errors import OptionError
from shardfuse.multidevice.execution.executor import Executor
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
        ("SHARDFUSE_DUMP_RANKS", "3-1", "such as 0,2-3"),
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
    "python_definition": ["def nvfuser_fusion(fd", "fd.ops.exp(tv0)"],
    "fusion_ir_concretized": ["%kernel_math {", "T1_l_float[iS2{12}, iS3{7}]\n   = exp("],
    "transform_propagator": ["T0 [mesh_x, -] on DeviceMesh{0 1 2}: given", "inferred, for exp at"],
    "fusion_ir_math": ["T1_l_float[ideviceIdx.x8{3}, iS9{4}, iS3{7}] (DeviceMesh{0 1 2})"],
    "pre_segmenter_logging": ["After propagate_with_routing:", "After decompose:"],
    "fusion_ir_preseg": ["= sum( T3_l_float[ideviceIdx.x"],
    "fusion_ir_presched": ["{4}", "= exp("],
    "host_ir_lowering": ["def run(T0):", "launch1(T0.data_ptr()"],
    "fusion_args": ["T0: torch.float32[4, 7], strides [7, 1], cpu"],
    "launch_param": ["scheduler=reduction", "CpuLaunch(tasks="],
    "cuda_kernel": ['extern "C" __global__ void'],
    "cpu_kernel": ["#pragma omp simd"],
}


# Only a compiled function is captured; see frontend/pytorch/state/test_reads.py.
@pytest.mark.parametrize("name", [name for name in DUMPS if name != "recapture"])
def test_dump(monkeypatch, capsys, name):
    monkeypatch.setenv("NVFUSER_DUMP", name)
    run_row_sums()
    output = capsys.readouterr().out
    assert f"===== {name} (rank 0) =====" in output
    assert output.count("=====") == 2 * output.count(f"===== {name} ")
    for text in EXPECTED[name]:
        assert text in output


def test_dumps_of_chosen_ranks(monkeypatch, capsys):
    monkeypatch.setenv("NVFUSER_DUMP", "fusion_ir,host_ir")
    monkeypatch.setenv("SHARDFUSE_DUMP_RANKS", "1-2")
    run_row_sums()
    headings = re.findall(r"===== (.*) =====", capsys.readouterr().out)
    assert sorted(headings) == ["fusion_ir (rank 1)", "host_ir (rank 1)", "host_ir (rank 2)"]
    monkeypatch.setenv("SHARDFUSE_DUMP_RANKS", "3")
    with pytest.raises(OptionError, match="starts at rank 3, but the job has 3"):
        run_row_sums()


def test_a_file_of_dumps_for_each_rank(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("NVFUSER_DUMP", "fusion_ir,host_ir")
    monkeypatch.setenv("SHARDFUSE_DUMP_RANKS", "0, 2")
    monkeypatch.setenv("SHARDFUSE_DUMP_DIR", str(tmp_path))
    (tmp_path / "rank0.txt").write_text("===== an earlier run =====")
    run_row_sums()
    assert capsys.readouterr().out == ""
    assert {p.name: re.findall(r"===== (.*) =====", p.read_text()) for p in tmp_path.iterdir()} == {
        f"rank{rank}.txt": [f"fusion_ir (rank {rank})", f"host_ir (rank {rank})"] for rank in (0, 2)
    }
