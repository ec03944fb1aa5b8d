"""Turns a Choice into the arguments of `parallelize`, and those into Python."""

from __future__ import annotations

import fnmatch
import glob
import inspect
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from torch import nn

from shardfuse.frontend.pytorch.autoplan.choices import Batch, Choice
from shardfuse.frontend.pytorch.autoplan.survey import Survey
from shardfuse.frontend.pytorch.graph.trees import Structure
from shardfuse.frontend.pytorch.placed import named_state
from shardfuse.frontend.pytorch.specs import P
from shardfuse.multidevice import DeviceMesh

# Results that are larger than this, or than this share of a device, are not sent to every rank.
_LARGEST_WHOLE_RESULTS, _LARGEST_SHARE = 256 << 20, 0.25

Entry = P | tuple[P, DeviceMesh]


class Arrangement(NamedTuple):
    mesh: DeviceMesh
    plan: dict[str, Entry]
    options: dict[str, Any]


def in_order(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments as `in_specs` counts them."""
    parameters = inspect.signature(module.forward).parameters.values()
    names = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
    return [*args, *map(kwargs.get, names[len(args) :])]


def batch_of(survey: Survey, given: Sequence[Any]) -> Batch:
    """It is the first axis of the first tensor, and the sequence may be the second."""
    first = next((x for x in given if isinstance(x, torch.Tensor) and x.ndim), None)
    if first is None:
        return Batch(1, 0)
    has_sequence = first.ndim > 1 and survey.attends_over(first.shape[1])
    return Batch(max(len(first), 1), first.shape[1] if has_sequence else 0)


def arranged(
    choice: Choice, survey: Survey, given: Sequence[Any], stage_of: Mapping[str, int]
) -> Arrangement:
    sizes = {name: size for name, size in choice.sizes.items() if size > 1} or {"dp": 1}
    ranks = numpy.arange(math.prod(sizes.values())).reshape(*sizes.values())
    stages = [DeviceMesh(numpy.atleast_1d(x), [*sizes][1:] or None) for x in ranks if "pp" in sizes]
    entries: dict[int, Entry] = {}
    for name, parameter in survey.module.named_parameters():
        spec = _spec(choice, name, parameter, name in survey.experts)
        entries[id(parameter)] = (spec, stages[stage_of.get(name, 0)]) if stages else spec
    by_name = {name: entries.get(id(x), P()) for name, x in named_state(survey.module).items()}
    batch = batch_of(survey, given)
    specs = [_argument_spec(choice, batch, argument) for argument in given]
    while specs and specs[-1] is None:
        specs.pop()
    options: dict[str, Any] = {"in_specs": specs} if specs else {}
    largest = min(_LARGEST_WHOLE_RESULTS, _LARGEST_SHARE * survey.cluster.memory_bytes)
    if ranks.size > 1 and sum(map(survey.nbytes, survey.results)) > largest:
        options["out_specs"] = _as_they_are(survey.returned, next(filter(None, specs), P()))
    if choice.recomputed:
        options["recompute"] = _spread(list(survey.blocks), choice.recomputed, survey.module)
    if choice.microbatches > 1:
        options["microbatches"] = choice.microbatches
    return Arrangement(DeviceMesh(ranks, [*sizes]), _with_patterns(by_name, P()), options)


def _spec(choice: Choice, name: str, parameter: torch.Tensor, is_expert: bool) -> P:
    """FSDP leaves vectors whole. It cuts the first axis, so that a shard is one piece of memory."""
    first, *others = choice.cut.specs.get(name, P()).entries or [None]
    cuts = () if first is None else first if isinstance(first, tuple) else (first,)
    if choice.has_experts_by_batch and is_expert:
        return P(("dp", *cuts), *others)
    if choice.is_fsdp and parameter.ndim > 1 and len(parameter) > 1:
        return P((*cuts, choice.stored_over), *others, stored=choice.stored_over)
    return P(first, *others)


def _argument_spec(choice: Choice, batch: Batch, argument: Any) -> P | None:
    if not isinstance(argument, torch.Tensor) or argument.shape[:1] != (batch.rows,):
        return None
    along = ("cp",) * (choice.cp > 1) + ("tp",) * choice.is_by_sequence
    spec = P("dp" if choice.dp > 1 else None, along * (argument.shape[1:2] == (batch.length,)))
    return spec if spec.entries else None


def _as_they_are(returned: Structure, batch_spec: P) -> Any:
    """The `out_specs` that leave the results where they are made."""
    if returned.role == "leaf":
        return P(*batch_spec.entries[:1])
    if isinstance(returned.kind, type) and issubclass(returned.kind, dict) and returned.keys:
        return dict.fromkeys(returned.keys)
    return [None] * len(returned.children)


def _spread(blocks: Sequence[str], share: float, module: nn.Module) -> list[str]:
    """Patterns for that share of the blocks, spread evenly over them."""
    counts = itertools.pairwise(math.ceil(n * share) for n in range(len(blocks) + 1))
    chosen = [name for name, (a, b) in zip(blocks, counts, strict=True) if a < b]
    lists = {name: name.rpartition(".")[0] for name in chosen}
    counted = [*lists.values()]
    is_whole = {x: counted.count(x) == len([*module.get_submodule(x).children()]) for x in counted}
    patterns = (
        f"{glob.escape(own)}.*".lstrip(".") if is_whole[own] else glob.escape(name)
        for name, own in lists.items()
    )
    return list(dict.fromkeys(patterns))


def _with_patterns(by_name: Mapping[str, Entry], default: P) -> dict[str, Entry]:
    """One pattern stands for all layers, where it matches nothing that is cut otherwise."""
    plan: dict[str, Entry] = {}
    is_uniform: dict[str, bool] = {}
    for name, entry in by_name.items():
        pattern = re.sub(r"(?<![^.])\d+(?![^.])", "*", own := glob.escape(name))
        if pattern not in is_uniform:
            is_uniform[pattern] = all(by_name[x] == entry for x in fnmatch.filter(by_name, pattern))
        if entry != default:
            plan[pattern if is_uniform[pattern] else own] = entry
    return plan


def as_python(arrangement: Arrangement) -> list[str]:
    mesh, plan, options = arrangement
    shape, names = ", ".join(map(str, mesh.shape)), list(mesh.names)
    lines = [
        "import torch",
        "import shardfuse as sf",
        "from shardfuse import P, Split",
        "",
        f"ranks = torch.arange({mesh.size}).reshape({shape})",
        f"mesh = sf.DeviceMesh(ranks, names={names})",
    ]
    if "pp" in names:
        stage = f"sf.DeviceMesh(own, names={names[1:]})" if names[1:] else "sf.DeviceMesh([own])"
        lines.append(f"stages = [{stage} for own in ranks.tolist()]")

    def spelled(entry: Entry) -> str:
        if isinstance(entry, P):
            return repr(entry)
        return f"({entry[0]!r}, stages[{entry[1].ranks[0] // entry[1].size}])"

    lines += _dictionary("plan", {pattern: spelled(entry) for pattern, entry in plan.items()})
    lines += _dictionary("options", {name: repr(value) for name, value in options.items()})
    return [*lines, "# model = sf.parallelize(model, mesh, plan, **options)"]


def _dictionary(name: str, entries: Mapping[str, str]) -> list[str]:
    if not entries:
        return [f"{name} = {{}}"]
    return [f"{name} = {{", *(f"    {key!r}: {text}," for key, text in entries.items()), "}"]
