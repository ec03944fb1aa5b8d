"""The result of segmentation."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path

from shardfuse.errors import FormatError, ShardfuseError
from shardfuse.files import write_whole
from shardfuse.ir.formats.printer import indented, print_fusion
from shardfuse.ir.formats.serialization import digest, from_json, to_json
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.ir.graph.tensor_view import TensorView, results
from shardfuse.ir.graph.values import Expr
from shardfuse.segmenter.drawing import to_graphviz
from shardfuse.segmenter.files import read_file, write_file
from shardfuse.segmenter.groups import Part, SegmentedEdge, SegmentedGroup, inputs_of

NameScheduler = Callable[[Sequence[Expr], Sequence[TensorView]], str]


class SegmentedFusion:
    """A complete Fusion, its groups with producers first, and the edges between them.

    `origin` is the Fusion that the user gave, or its digest.
    """

    def __init__(
        self,
        fusion: Fusion,
        parts: Sequence[Part],
        scheduler_of: NameScheduler,
        origin: Fusion | str,
    ) -> None:
        self.fusion = fusion
        self.origin = origin
        inputs = [inputs_of(part.exprs) for part in parts]
        wanted = set(fusion.outputs()).union(*inputs)
        groups = []
        for number, part in enumerate(parts):
            made = (tensor for e in part.exprs if e not in part.copies for tensor in results(e))
            outputs = tuple(filter(wanted.__contains__, made))
            scheduler = scheduler_of(part.exprs, outputs)
            groups.append(SegmentedGroup(number, scheduler, part, inputs[number], outputs))
        self.groups = tuple(groups)
        made_by = {tensor: group for group in groups for tensor in group.outputs}
        self.edges = tuple(
            SegmentedEdge(made_by[tensor], group, tensor)
            for group in groups
            for tensor in group.inputs
            if tensor in made_by
        )

    def validate(self) -> None:
        """Raises unless the groups are acyclic, compute the outputs, and overlap only in copies."""
        owners = Counter(
            e for group in self.groups for e in group.exprs if e not in group.part.copies
        )
        if shared := [expr for expr, count in owners.items() if count > 1]:
            raise ShardfuseError(f"two groups own {shared[0]}")
        ready = set(self.fusion.inputs())
        for group in self.groups:
            if not ready.issuperset(group.inputs):
                raise ShardfuseError(f"{group} reads what no earlier group makes")
            ready.update(group.outputs)
        if not ready.issuperset(self.fusion.outputs()):
            raise ShardfuseError("no group makes one of the outputs")

    def draw(self, path: str | PathLike[str] | None = None) -> str:
        """Returns Graphviz source, and writes it to `path` if one is given."""
        text = to_graphviz(self.fusion, self.groups)
        if path is not None:
            write_whole(path, text)
        return text

    def save(self, path: str | PathLike[str]) -> None:
        places = {expr: place for place, expr in enumerate(self.fusion.exprs())}
        groups = [
            {
                "scheduler": group.scheduler,
                "exprs": [places[expr] for expr in group.exprs],
                "copies": sorted(places[expr] for expr in group.part.copies),
            }
            for group in self.groups
        ]
        origin = self.origin if isinstance(self.origin, str) else digest(self.origin)
        write_file(Path(path), {"origin": origin, "fusion": to_json(self.fusion), "groups": groups})

    @staticmethod
    def load(path: str | PathLike[str], fusion: Fusion | None = None) -> SegmentedFusion:
        """Given a `fusion`, checks that the file was saved from an equal one."""
        data = read_file(Path(path))
        try:
            loaded = from_json(data["fusion"])
            expr_at = loaded.recorded.__getitem__
            parts = [
                Part(tuple(map(expr_at, group["exprs"])), frozenset(map(expr_at, group["copies"])))
                for group in data["groups"]
            ]
            names = (str(group["scheduler"]) for group in data["groups"])
            segmented = SegmentedFusion(loaded, parts, lambda *_: next(names), str(data["origin"]))
            segmented.validate()
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            raise FormatError(
                f"{path} is not a valid saved fusion ({error}); save it again"
            ) from error
        if fusion is not None and digest(fusion) != segmented.origin:
            raise FormatError(
                f"{path} was saved from another fusion; segment this one, and save that"
            )
        return segmented

    def __str__(self) -> str:
        lines = [
            print_fusion(self.fusion),
            "",
            "Segmented_Fusion{",
            "groups:",
            *indented(self.groups),
            "edges:",
            *indented(self.edges),
            "",
            "group details:",
        ]
        for group in self.groups:
            lines += [f"g{{({group.scheduler})", f"group id: {group.id}"]
            lines += ["inputs:", *indented(group.inputs), "outputs:", *indented(group.outputs), ""]
            lines += [*(f"{expr} ({expr.number})" for expr in group.exprs), "}", ""]
        return "\n".join([*lines, "} //Segmented_Fusion"])
