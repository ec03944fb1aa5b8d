"""Any program, on any meshes, under any layouts, gives what one device gives."""

from functools import partial

from shardfuse.multidevice.plan_options import RING, SCHEDULES, PlanOptions
from shardfuse.multidevice.simulator import simulate
from tests.programs import check_on_rank, random_program, scheduled_program, seeds

RANKS = (2, 3, 4, 4, 2, 4, 6, 8, 2, 3, 4, 4, 5, 4, 8, 12, 2, 3, 4, 16)


def pytest_generate_tests(metafunc):
    draws = metafunc.config.getoption("--draws")
    quick = 200 if metafunc.function is test_random_program else 60
    metafunc.parametrize("seed", range(*draws) if draws else seeds(quick, exhaustive=1000))


def test_random_program(seed):
    ranks = RANKS[seed % len(RANKS)]
    simulate(ranks, partial(check_on_rank, random_program(seed, ranks)))


def test_random_schedule(seed):
    ranks = RANKS[seed % 7]
    overlap, microbatches = [1, 2, 3, RING][seed % 4], 1 + (seed % 5 < 2)
    plan_options = PlanOptions(
        overlap, microbatches=microbatches, schedule=SCHEDULES[seed % 3 == 0]
    )
    simulate(
        ranks, partial(check_on_rank, scheduled_program(seed, ranks), plan_options=plan_options)
    )
