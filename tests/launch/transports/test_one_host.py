import mmap

import pytest
import torch

from shardfuse.errors import CommunicationError
from shardfuse.launch.transport import Kind
from shardfuse.launch.transports import one_host


def teams(members):
    memory = mmap.mmap(-1, one_host.bytes_needed(members))
    return [one_host.SharedTeam(memory, members, place) for place in range(members)]


@pytest.mark.parametrize("members", [2, 3, 7])
@pytest.mark.parametrize("count", [1, 43_691, 200_003])
def test_every_member_gets_the_same_bits(members, count):
    terms = torch.randn(members, count, dtype=torch.float64)
    terms[0, 0], terms[1, 0] = torch.inf, -torch.inf
    totals = terms.clone()
    requests = [
        x.start(Kind.all_reduce, y[:0], y) for x, y in zip(teams(members), totals, strict=True)
    ]
    while sum(request.Test() for request in requests) < members:
        pass
    torch.testing.assert_close(totals[0], terms.sum(0), equal_nan=True)
    assert (totals[:, 1:] == totals[0, 1:]).all()


def test_an_interrupted_collective_is_not_taken_for_done():
    def interrupted():
        yield from ()
        raise KeyboardInterrupt

    team = teams(2)[0]
    team._pending.append(request := one_host.Request(team, interrupted()))
    with pytest.raises(KeyboardInterrupt):
        request.Test()
    with pytest.raises(CommunicationError, match="interrupted"):
        request.Test()
