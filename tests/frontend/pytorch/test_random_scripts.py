"""Whole scripts give eager's results on two ranks, or are refused where they are exotic."""

import pytest

from tests.random_scripts import Script, draw_script, judge, shrunk

IN_CI, IN_ALL, TOGETHER = 24, 5000, 8
BATCHES = [
    pytest.param(first, marks=[pytest.mark.exhaustive] * (first >= IN_CI))
    for first in range(0, IN_ALL, TOGETHER)
]


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("first", BATCHES)
def test_random_scripts(first):
    for seed in range(first, first + TOGETHER):
        verdict, particulars = judge(script := draw_script(seed))
        assert verdict in ("right", "refused"), f"{seed} {verdict}: {particulars}\n{shrunk(script)}"


def test_a_capture_that_misses_a_change_is_found_wrong(monkeypatch):
    steps = ["r, loss = f(t0, t1, 1.5, box)", "SCALE = 3.0", "r, loss = f(t0, t1, 1.5, box)"]
    script = Script(draw_script(0).setting, ["h = h * SCALE"], "h, h.sum()", steps)
    assert judge(script)[0] == "right"
    monkeypatch.setattr("shardfuse.frontend.pytorch.state.guard.all_pass", lambda probes: True)
    assert judge(script)[0] == "wrong"
