"""Counts what really reaches each simulated rank from the others."""

from shardfuse.launch.transport import Kind
from shardfuse.multidevice.simulator import simulate
from tests.programs import run_on_rank


def traffic(program, ranks):
    """Checks the values. Returns, for each rank, the kind and the bytes received of each call."""

    def run(communicator):
        calls, post = [], communicator.post

        def counted(collective, send, receive):
            count, own = receive.numel(), collective.team.index(communicator.rank())
            if collective.receive_counts:
                count -= collective.receive_counts[own]
            elif collective.kind in (Kind.all_gather, Kind.gather):
                count -= count // len(collective.team)
            calls.append((collective.kind, count * receive.itemsize))
            return post(collective, send, receive)

        communicator.post = counted
        run_on_rank(program, communicator)
        return calls

    return simulate(ranks, run)
