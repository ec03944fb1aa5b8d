"""The types that some transport cannot move or reduce as they are."""

import pytest
import torch

from shardfuse import DeviceMesh, FusionDefinition
from tests.collectives import collective_program, numbered
from tests.programs import Program, run_on_rank, shard

COMPLEX = numbered((8, 7)) % 3 - 1j * (numbered((8, 7)) % 2) + 1
INT16 = numbered((8, 7), torch.int16) * 500  # its sums wrap
E8M0 = numbered((8, 7), torch.float8_e8m0fnu)
UINT64 = torch.tensor([[1, 2**63], [2**64 - 1, 2], [3, 4], [5, 6]], dtype=torch.uint64)


@pytest.mark.parametrize("data", [COMPLEX, INT16, E8M0], ids=lambda data: str(data.dtype))
def test_moves(communicator, data):
    case = collective_program("all_to_all", communicator.size(), data)
    case.expected = [data]
    run_on_rank(case, communicator, exact=True)


@pytest.mark.parametrize(
    ("op", "data", "expected", "kind"),
    [
        ("sum", COMPLEX, COMPLEX.sum(0), "all_reduce"),
        ("sum", COMPLEX, COMPLEX.sum(0), "reduce_scatter"),
        ("prod", COMPLEX, COMPLEX.prod(0), "all_gather"),
        ("sum", INT16, INT16.sum(0, dtype=torch.int16), "all_reduce"),
        ("sum", E8M0, E8M0.float().sum(0).to(E8M0.dtype), "all_reduce"),
        ("max", UINT64, torch.tensor([2**64 - 1, 2**63], dtype=torch.uint64), "all_reduce"),
    ],
)
def test_reductions(communicator, op, data, expected, kind):
    mesh = DeviceMesh(range(communicator.size()))
    with FusionDefinition() as fd:
        x = shard(fd.from_pytorch(data, static_sizes=True), mesh, 0)
        y = getattr(fd.ops, op)(x, [0], **({} if op == "max" else {"dtype": x.dtype()}))
        fd.add_output(shard(y, mesh, 1 if kind == "reduce_scatter" else None))
    plan = run_on_rank(Program(fd, [data], [expected]), communicator, exact=True)
    assert [collective.kind for collective in plan.collectives] == [kind]
