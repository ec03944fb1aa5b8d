"""Any program, on any meshes, under any layouts, gives what one device gives."""

from functools import partial

from shardfuse.multidevice.simulator import simulate
from tests.programs import check_on_rank, random_program, seeds

RANKS = (2, 3, 4, 4, 2, 4, 6, 8, 2, 3, 4, 4, 5, 4, 8, 12, 2, 3, 4, 16)


def pytest_generate_tests(metafunc):
    draws = metafunc.config.getoption("--draws")
    metafunc.parametrize("seed", range(*draws) if draws else seeds(quick=200, exhaustive=1000))


def test_random_program(seed):
    ranks = RANKS[seed % len(RANKS)]
    simulate(ranks, partial(check_on_rank, random_program(seed, ranks)))
