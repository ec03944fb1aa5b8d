"""The logic around a graph, against a stand-in."""

import subprocess
import sys
import weakref

import pytest
import torch

from shardfuse.runtime.cuda.graph import GraphedProgram, callers_own
from tests.stand_in_graphs import Recorder


@pytest.fixture
def recorder():
    return Recorder()


@pytest.fixture
def program(recorder):
    def run(x, weight, scale):
        return [x * weight * scale, x.clone()]

    graphed = GraphedProgram(run, torch.device("cpu"), recorder.capture)
    return lambda *inputs: list(map(callers_own, graphed(*inputs)))


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(2, 3),
        lambda: torch.randn(7, 5)[1::2, 2:4].t(),
        lambda: torch.randn(3).expand(2, 3),
        lambda: torch.randn(0, 3),
    ],
)
def test_changing_inputs_are_copied_and_results_are_the_callers_own(program, recorder, make):
    weight, batches = torch.randn(3), [make() for _ in range(5)]
    originals = [batch.clone() for batch in batches]
    results = [program(batch, weight, 2.0) for batch in batches]
    torch.testing.assert_close(results, [[x * weight * 2, x] for x in originals])
    torch.testing.assert_close(batches, originals)
    assert (recorder.captures, recorder.replays) == (1, 3)


def test_a_weight_is_read_in_place_until_it_is_replaced(program, recorder):
    x, weight = torch.ones(1), torch.ones(1)
    for step in range(2, 6):
        assert program(x, weight.fill_(step), 1.0)[0].item() == step
    assert recorder.captures == 1
    for step in range(6, 9):
        assert program(x, torch.full([1], float(step)), 1.0)[0].item() == step
    assert (recorder.captures, weight.item()) == (2, 5)


def test_an_update_in_place_reaches_an_input_that_was_copied():
    def run(x):
        x.add_(1)
        return []

    program = GraphedProgram(run, torch.device("cpu"), Recorder().capture, updated=[0])
    given = [torch.full([2], float(n)) for n in range(4)]
    for x in given:
        program(x)
    assert [x[0].item() for x in given] == [1, 2, 3, 4]


def test_a_changing_scalar_ends_replay_with_a_warning(program, recorder):
    x = torch.ones(1)
    assert [program(x, x, 2.0)[0].item() for _ in range(3)] == [2, 2, 2]
    with pytest.warns(UserWarning, match="scalar input 2.*0-d tensor"):
        assert program(x, x, 3.0)[0].item() == 3
    assert (program(x, x, 4.0)[0].item(), recorder.replays) == (4, 1)


def test_a_graph_keeps_no_input_alive(program, recorder):
    x, cache = torch.ones(3), torch.ones(3)
    for _ in range(3):
        program(x, cache, 1.0)
    memory = weakref.ref(cache.untyped_storage())
    del cache
    assert memory() is None and recorder.replays == 1
    assert program(x, torch.full([3], 2.0), 1.0)[0].tolist() == [2, 2, 2]


ENDING = """
import atexit, weakref, torch
from shardfuse.runtime.cuda.graph import GraphedProgram

def capture(work):
    weakref.finalize(replay := lambda: None, print, "graph").atexit = False
    return replay, work()

atexit.register(print, "backends")
program = GraphedProgram(lambda: [], torch.device("cpu"), capture)
program(), program()
"""


def test_graphs_are_gone_before_the_job_shuts_its_backends_down():
    ended = subprocess.run([sys.executable, "-c", ENDING], capture_output=True, text=True)
    assert ended.stdout.split() == ["graph", "backends"], ended.stderr
