"""`recompute=`: activation checkpointing of submodules, with no change to the model."""

from __future__ import annotations

import difflib
import fnmatch
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import nn

from shardfuse.errors import OptionError
from shardfuse.frontend.pytorch.capture.recompute import call_recomputed
from shardfuse.frontend.pytorch.graph.nodes import RECORDING


def recompute_submodules(module: nn.Module, patterns: str | Sequence[str]) -> None:
    """A `*` also matches dots, so only the outermost matches count."""
    given = list(patterns) if isinstance(patterns, Collection) else [patterns]
    given = [patterns] if isinstance(patterns, str) else given
    names, matched = _by_name(module), set[nn.Module]()
    for pattern in given:
        if not isinstance(pattern, str):
            raise OptionError(
                f"recompute has {pattern!r}; give patterns over the names of submodules, such as "
                "'model.layers.*'"
            )
        if not (found := [name for name in names if fnmatch.fnmatchcase(name, pattern)]):
            near = difflib.get_close_matches(pattern, names, n=3, cutoff=0)
            raise OptionError(
                f"recompute's pattern {pattern!r} matches no submodule; the nearest names are "
                f"{near}"
            )
        matched.update(names[name] for name in found)
    for chosen in dict.fromkeys(_outermost(module, matched)):
        forward = chosen.forward
        vars(chosen)["forward"] = update_wrapper(partial(_recomputed, forward), forward, (), ())


def _by_name(module: nn.Module) -> dict[str, nn.Module]:
    """A model that peft has wrapped also goes by the names that it had before."""
    unwrap = getattr(type(module), "get_base_model", None)
    roots = [module, unwrap(module)] if unwrap else [module]
    pairs = (pair for root in roots for pair in root.named_modules(remove_duplicate=False))
    return {name: submodule for name, submodule in pairs if name}


def _outermost(module: nn.Module, matched: Collection[nn.Module]) -> Iterator[nn.Module]:
    """A container with no forward, such as a ModuleList, stands for its members."""
    for child in module.children():
        if child not in matched:
            yield from _outermost(child, matched)
        elif type(child).forward is nn.Module.forward and "forward" not in vars(child):
            yield from _outermost(child, set(child.children()))
        else:
            yield child


def _recomputed(forward: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    if (recording := RECORDING.get()) is None or not torch.is_grad_enabled():
        return forward(*arguments, **named)
    return call_recomputed(recording, partial(forward, *arguments, **named))
