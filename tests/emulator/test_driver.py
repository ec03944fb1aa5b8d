import numpy as np
import pytest
import torch

from shardfuse.codegen.cuda.schedule import Gpu
from shardfuse.multidevice.execution.executor import Executor
from shardfuse.multidevice.simulator import simulate
from shardfuse.runtime.cuda.backend import CudaBackend
from tests.emulator import Finding, Stream
from tests.emulator.driver import StandInDriver, is_installed, new_emulator, pytest_under_driver
from tests.emulator.fusions import CASES, define, embedding, quarters, reference, run, scale
from tests.programs import random_program, run_on_rank

FILL = 'extern "C" __global__ void fill(float* out, float value) { out[threadIdx.x] = value; }'
REVERSE = """
extern "C" __global__ void reverse(float* data, int count) {
  extern __shared__ __align__(16) unsigned char dynamic_shared[];
  float* staged = (float*)dynamic_shared;
  for (int i = threadIdx.x; i < count; i += blockDim.x) staged[i] = data[i];
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += blockDim.x) data[i] = staged[count - 1 - i];
}"""


class TestFromOutside:
    __test__ = not is_installed()

    def test_the_cases_below_pass_under_the_driver(self):
        assert " passed" in pytest_under_driver(f"{__file__}::TestUnderDriver")


class TestUnderDriver:
    __test__ = is_installed()

    @pytest.fixture
    def driver(self):
        return new_emulator(Gpu("sm_80"))

    def test_the_backend_is_the_products_own(self, driver):
        assert type(driver) is StandInDriver
        assert type(driver.backend(torch.device("cpu"), None).wrapped) is CudaBackend

    @pytest.mark.parametrize("case", CASES)
    def test_values(self, driver, case):
        torch.testing.assert_close(run(driver, *CASES[case]), reference(*CASES[case]))
        assert driver.launches

    def test_simulated_ranks_share_a_driver(self, driver):
        program = random_program(0, ranks=2)
        simulate(2, lambda ranks: run_on_rank(program, ranks, choose_backend=driver.backend))
        assert driver.launches

    def test_each_launch_is_on_the_stream_that_is_then_current(self, driver):
        function, inputs = CASES["split reduction"]
        executor = Executor(define(function, inputs), choose_backend=driver.backend)
        for handle in (0x7F00_0000_1230, 0, 0x4560):
            driver.launches.clear()
            driver.current_stream = Stream(handle)
            executor.run(inputs)
            assert {launch.stream for launch in driver.launches} == {handle}

    def test_an_empty_launch_is_skipped(self, driver):
        (output,) = run(driver, scale, [quarters(0, 8), 2.0])
        assert output.shape == (0, 8)
        assert driver.launches == []

    def test_an_empty_grid_is_a_finding(self, driver):
        with pytest.raises(Finding, match="invalid launch"):
            driver.run(FILL, (0,), (4,), [torch.zeros(4), np.float32(1)])

    def test_grid_and_block_arrive(self, driver):
        launch = driver.run('extern "C" __global__ void idle() {}', (2, 3, 4), (5, 6, 7), [])
        assert (launch.grid, launch.block) == ((2, 3, 4), (5, 6, 7))

    def test_a_finding_in_a_kernel_crosses_cupy(self, driver):
        with pytest.raises(Finding, match="trap"):
            run(driver, embedding, [torch.tensor([5]), quarters(5, 16)])

    @pytest.mark.parametrize(
        ("kind", "values"),
        [
            ("wrong argument width", [1.5]),
            ("wrong argument type", [np.int32(1)]),
            ("wrong argument count", []),
            ("wrong argument count", [np.float32(1.5)] * 2),
        ],
    )
    def test_wrong_arguments(self, driver, kind, values):
        out = torch.zeros(4)
        with pytest.raises(Finding, match=kind):
            driver.run(FILL, (1,), (4,), [out, *values])
        driver.run(FILL, (1,), (4,), [out, np.float32(1.5)])
        assert out.tolist() == [1.5] * 4

    def test_shared_memory_over_48_kb_must_be_asked_for(self, driver):
        data, kernel = torch.arange(20_000.0), driver.load(REVERSE)
        launch = ((1,), (64,), (data.data_ptr(), np.int32(len(data))))
        with pytest.raises(Finding, match="max_dynamic_shared_size_bytes is 49152"):
            kernel(*launch, shared_mem=data.nbytes)
        with pytest.raises(Finding, match="sm_80 lacks"):
            kernel.max_dynamic_shared_size_bytes = 164 * 1024
        kernel.max_dynamic_shared_size_bytes = data.nbytes
        kernel(*launch, shared_mem=data.nbytes)
        assert kernel.max_dynamic_shared_size_bytes == data.nbytes
        assert [launch.dynamic_shared_bytes for launch in driver.launches] == [data.nbytes]
        assert torch.equal(data, torch.arange(20_000.0).flip(0))
