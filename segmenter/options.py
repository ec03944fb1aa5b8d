"""What a caller tells the segmenter."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.ir.graph.values import Expr
from shardfuse.options import check_names
from shardfuse.segmenter.rules import RULE_NAMES


@dataclass(frozen=True)
class Refusal:
    """A no from `can_merge`, with the reason for the log."""

    reason: str

    def __bool__(self) -> bool:
        return False


# Given a group's Exprs and outputs: its scheduler's name, True, or something false.
CanMerge = Callable[[Sequence[Expr], Sequence[TensorView]], str | bool | Refusal | None]


@dataclass(frozen=True, kw_only=True)
class SegmentCandidateFinderOptions:
    # Each resharding Expr is alone in its group, and all else merges; no scheduler is asked.
    only_segment_resharding_exprs: bool = False
    run_translate_welford: bool = True
    run_combine_reductions: bool = True
    run_herrmann_merge: bool = True
    run_final_merge: bool = True
    rules_off: Collection[str] = frozenset()
    # Bounds compile time and register use.
    max_ops_per_group: int = 128

    def __post_init__(self) -> None:
        names = [self.rules_off] if isinstance(self.rules_off, str) else self.rules_off
        object.__setattr__(self, "rules_off", check_names("rules_off", names, RULE_NAMES))
