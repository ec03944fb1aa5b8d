"""nvFuser's names for scheduling one GPU by hand. They can be imported, and raise when used."""

from typing import NoReturn

from shardfuse.errors import ShardfuseError


def refuse(name: str) -> NoReturn:
    raise ShardfuseError(
        f"{name}: hand scheduling of one GPU is out of scope, as shardfuse schedules every kernel "
        "itself; drop the schedule and call fd.execute(inputs)"
    )


class KernelExecutor:
    def __init__(self, *arguments: object, **named: object) -> None:
        refuse("KernelExecutor")


class _Schedule:
    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # tools probe every object of a module for such names
            raise AttributeError(name)
        refuse(f"schedule.{name}")


schedule = _Schedule()
