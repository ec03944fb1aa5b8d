"""The ops of torch's own database, on sharded inputs: their values and their gradients."""

import json

import pytest

from tests.launchers import launch, succeeded


def reports(*arguments, timeout=300):
    program = ("-m", "tests.frontend.pytorch.lowering.op_database", *arguments)
    found = map(json.loads, succeeded(launch("python", 1, *program, timeout=timeout)).splitlines())
    return [report for report in found if report["verdict"]]


def test_a_sample():
    names = ["lcm", "nn.functional.pixel_shuffle", "nonzero", "scatter_reduce.amax", "tril"]
    found = {x["op"]: (x["verdict"], x["why"], x["fallbacks"]) for x in reports(*names)}
    assert found == dict.fromkeys(names, ("right", "", []))


@pytest.mark.exhaustive
@pytest.mark.timeout(7200)
def test_every_op():
    found = reports(timeout=7000)
    assert len(found) > 640
    assert [x for x in found if x["verdict"] in ("wrong", "crash")] == []
    right = [x for x in found if x["verdict"] == "right"]
    assert len(right) >= 0.98 * len(found)
    assert sum(not x["fallbacks"] for x in right) >= 0.75 * len(found)
