"""Any program, on any meshes, under any layouts, gives what one device gives."""

from tests.programs import random_program, seeds, simulate_program

RANKS = (2, 3, 4, 4, 2, 4, 6, 8, 2, 3, 4, 4, 5, 4, 8, 12, 2, 3, 4, 16)


def pytest_generate_tests(metafunc):
    draws = metafunc.config.getoption("--draws")
    metafunc.parametrize("seed", range(*draws) if draws else seeds(quick=200, exhaustive=1000))


def test_random_program(seed):
    ranks = RANKS[seed % len(RANKS)]
    simulate_program(random_program(seed, ranks), ranks)
