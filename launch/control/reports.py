"""The words in which a job's end is explained."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

_MOST_NAMED = 8


@dataclass(frozen=True)
class RankStatus:
    """A rank's answer to an inquiry."""

    calls: int
    is_waiting: bool
    doing: str
    lines: Sequence[str]


Answers = Mapping[int, RankStatus | None]


def named(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - _MOST_NAMED} more" if len(ranks) > _MOST_NAMED else ""
    return ", ".join(f"rank {rank}" for rank in ranks[:_MOST_NAMED]) + more


def at_fault(answers: Answers) -> list[int]:
    """Those that do not answer; or else those furthest behind, of the ones that wait for nobody."""
    answered = {rank: answer for rank, answer in answers.items() if answer is not None}
    if silent := [rank for rank in answers if rank not in answered]:
        return silent
    places = {rank: (answer.is_waiting, answer.calls) for rank, answer in answered.items()}
    last = min(places.values())
    behind = [rank for rank, place in places.items() if place == last]
    return behind if len(behind) < len(answers) else []


def survey(answers: Answers) -> Iterable[str]:
    """A paragraph for each set of ranks that give the same answer, the smallest sets first."""
    most = max((answer.calls for answer in answers.values() if answer), default=0)
    alike: dict[str, list[int]] = {}
    for rank, answer in answers.items():
        text = "no answer; it has died, is stopped, or holds Python's lock in native code"
        if answer is not None:
            stack = "".join(f"\n      called from {line}" for line in answer.lines)
            text = "behind, " * (answer.calls < most) + answer.doing + stack
        alike.setdefault(text, []).append(rank)
    ordered = sorted(alike.items(), key=lambda item: len(item[1]))
    return (f"  {named(ranks)}: {text}" for text, ranks in ordered[:_MOST_NAMED])
