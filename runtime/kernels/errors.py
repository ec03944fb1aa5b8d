"""The error for an index that is outside its axis."""

from collections.abc import Iterable

from shardfuse.errors import InputError
from shardfuse.ir.graph.values import Expr


class OutOfRangeError(InputError, IndexError):
    """torch raises an IndexError for some ops, and a RuntimeError for others. This is both."""


def out_of_range(suspects: Iterable[Expr]) -> OutOfRangeError:
    places = dict.fromkeys(f"{expr.op} at {expr.source}" for expr in suspects)
    return OutOfRangeError(
        f"{' or '.join(places)}: an index is out of range; "
        "indices must be at least 0 and less than the size of the axis that they index"
    )
