"""Collectives that are in flight together, on real transports."""

import pytest

from tests.multidevice.scheduling import test_streams
from tests.programs import run_on_rank

PROGRAMS = {
    # Large enough for MPI's requests to move in the background.
    "gather_in_chunks": lambda ranks: test_streams.gather_then_product(ranks, 9001, 3, False),
    "gather_in_a_ring": lambda ranks: test_streams.gather_then_product(ranks, 9001, ranks, True),
    "sum_in_chunks": lambda ranks: test_streams.product_then_sum(ranks, 9001, 3, False, False),
    "sum_in_a_ring": lambda ranks: test_streams.product_then_sum(ranks, 3, ranks, True, True),
    "stages": lambda ranks: test_streams.staged(2, 3, ranks // 2),
    "experts": lambda ranks: test_streams.mixture(ranks, [0, 0, 0, 11, 17], 9),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_schedule(communicator, name):
    assert run_on_rank(PROGRAMS[name](communicator.size()), communicator).collectives
