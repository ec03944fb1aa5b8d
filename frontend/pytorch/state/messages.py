"""What a function prints and logs, kept from its capture so that each call can say it.

Often only one rank does that, and it must run the same program as the others.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from shardfuse.frontend.pytorch.state.reach import Unrepeatable
from shardfuse.runtime.torch_private import tree_leaves, tree_map

# Something to call, and its arguments, in which each call puts numbers for the symbols.
Message = tuple[Callable[..., None], tuple[Any, ...]]
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Messages(list[Message]):
    def print(self, *values: Any, **named: Any) -> None:
        texts = (_copied(x) if _has_symbols(x) else str(x) for x in values)
        self.append((partial(print, **named), tuple(texts)))

    @contextmanager
    def diverted(self, logger: logging.Logger, message: Any, arguments: Any) -> Iterator[None]:
        """Around the making of one record, which the logger then does not handle."""
        has_symbols, thread = _has_symbols((message, arguments)), threading.get_ident()

        def keep(record: logging.LogRecord) -> bool:
            if threading.get_ident() == thread:
                given = _copied((message, arguments)) if has_symbols else (record.getMessage(), ())
                place = record.levelno, record.pathname, record.lineno, record.funcName
                self.append((partial(_log, logger, *place), given))
            return threading.get_ident() != thread

        logger.filters.insert(0, keep)
        try:
            yield
        finally:
            logger.filters.remove(keep)


def _log(
    logger: logging.Logger, level: int, file: str, line: int, function: str, text: Any, values: Any
) -> None:
    logger.handle(logger.makeRecord(logger.name, level, file, line, text, values, None, function))


def _has_symbols(tree: Any) -> bool:
    leaves = tree_leaves(tree)
    if any(isinstance(leaf, torch.Tensor) for leaf in leaves):
        raise Unrepeatable("the function prints or logs a tensor")
    return any(isinstance(leaf, _SYMBOLS) for leaf in leaves)


def _copied(tree: Any) -> Any:
    """The function may go on to change its lists."""
    return tree_map(lambda leaf: leaf, tree, is_leaf=lambda x: type(x) is torch.Size)
