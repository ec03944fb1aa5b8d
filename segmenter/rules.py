"""Which merges pay. The rules propose, and the schedulers' test decides."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

from shardfuse.ir import ops


class Pattern(IntEnum):
    """A group's is the highest among its ops."""

    RESHAPE = 0
    ELEMENTWISE = 1
    BROADCAST = 2
    REDUCE = 3
    OPAQUE = 4


RESHAPES = (ops.RESHAPE, ops.SQUEEZE)
BROADCASTS = (ops.BROADCAST, ops.EXPAND)
REORDERINGS = (ops.PERMUTE, ops.SLICE, ops.PICK, ops.CAT)
GATHERS = (*ops.GATHERS, ops.CSR_ROWS)


def pattern_of(op: ops.Op) -> Pattern:
    if op.kind is ops.OpKind.LIBRARY:
        return Pattern.OPAQUE
    if op.kind is ops.OpKind.REDUCTION or op is ops.SUM_IN_PARTS:
        return Pattern.REDUCE
    if op in BROADCASTS:
        return Pattern.BROADCAST
    return Pattern.RESHAPE if op in RESHAPES else Pattern.ELEMENTWISE


@dataclass(frozen=True)
class Link:
    """One edge between two groups: the ops at its ends, and the groups' patterns."""

    source: ops.Op
    target: ops.Op
    producer: Pattern
    consumer: Pattern

    def touches(self, *kinds: ops.Op) -> bool:
        return self.source in kinds or self.target in kinds


# The first rule that matches a link is the only one that may merge it.
RULES: dict[str, Callable[[Link], bool]] = {
    # An in-place update, with the producer of its value.
    "assign": lambda link: link.target is ops.ASSIGN,
    # A gather, into whatever reads it, and with the producers of its indices.
    "gather": lambda link: link.touches(*GATHERS),
    # Scatters, segment sum and one-hot with their producers; one-hot with its consumers too.
    "scatter": lambda link: link.touches(*ops.SCATTERS, ops.ONE_HOT),
    # A reduction with later broadcasts and reductions, through registers or shared memory.
    "stitch": lambda link: link.producer is Pattern.REDUCE and link.consumer >= Pattern.BROADCAST,
    "reduce_output": lambda link: link.producer is Pattern.REDUCE,
    "reduce_input": lambda link: link.consumer is Pattern.REDUCE,
    # Transposes, slices and cats, which are arithmetic on their neighbours' indices.
    "transpose": lambda link: link.touches(*REORDERINGS),
    "reshape": lambda link: link.touches(*RESHAPES),
    "broadcast": lambda link: link.touches(*BROADCASTS),
    "elementwise": lambda link: True,
}
# These two follow no edge: groups that read the same thing, and cheap chains copied into a reader.
HORIZONTAL, RECOMPUTE = "horizontal", "recompute"
RULE_NAMES = (*RULES, HORIZONTAL, RECOMPUTE)


def rule_for(link: Link) -> str:
    return next(name for name, matches in RULES.items() if matches(link))
