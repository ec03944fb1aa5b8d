"""Lets equal definitions share their plans and kernels."""

import functools
import operator
import threading
from collections.abc import Callable
from typing import ParamSpec

from shardfuse.cache import Cache
from shardfuse.errors import OptionError
from shardfuse.frontend.nvfuser.definition import FusionDefinition
from shardfuse.frontend.nvfuser.executor_cache import FusionExecutorCache
from shardfuse.frontend.nvfuser.fusion import Fusion, check_fusion
from shardfuse.ir.formats.structure import structure_of

Parameters = ParamSpec("Parameters")


class LRUCache:
    """All ranks must look up the same fusions in the same order, so that they forget alike."""

    def __init__(self, max_fusions: int = 16384) -> None:
        if operator.index(max_fusions) < 1:
            raise OptionError(f"max_fusions is {max_fusions}; give room for 1 or more")
        # Each with the revision of its Fusion, the least recently used first.
        self._entries: Cache[str, tuple[FusionExecutorCache, int]] = Cache(max_fusions)
        self._lookups = self._hits = 0
        self._lock = threading.Lock()

    def cache_compile(self, fusion: Fusion) -> FusionExecutorCache:
        """The result runs a copy, which later edits of `fusion` do not reach."""
        key = structure_of(check_fusion(fusion))
        with self._lock:
            self._lookups += 1
            cached, revision = self._entries.pop(key, (None, None))
            if cached is not None and cached.fusion().container.revision == revision:
                self._hits += 1
            else:
                cached = FusionExecutorCache(fusion._copy())
            self._entries.put(key, (cached, cached.fusion().container.revision))
        return cached

    def num_fusions(self) -> int:
        return len(self._entries)

    def stats(self) -> str:
        return (
            f"Max Fusions Allowed: {self._entries.limit}\n"
            f"Total Fusions in Cache: {self.num_fusions()}\n"
            f"Cache Lookups: {self._lookups}\n"
            f"Cache Hits: {self._hits}\n"
            f"Hit Rate: {self._hits / max(self._lookups, 1):.2%}\n"
        )


class LruFusionCache(LRUCache):
    """Decorates functions that return a FusionDefinition. They gain `stats` and `num_fusions`."""

    def __call__(
        self, define: Callable[Parameters, FusionDefinition]
    ) -> Callable[Parameters, FusionDefinition]:
        @functools.wraps(define)
        def cached(*arguments: Parameters.args, **named: Parameters.kwargs) -> FusionDefinition:
            fd = define(*arguments, **named)
            if not isinstance(fd, FusionDefinition):
                raise TypeError(
                    f"a function under LruFusionCache returned a {type(fd).__name__}; "
                    "return its FusionDefinition"
                )
            if not hasattr(fd, "fec"):
                fd.fec = self.cache_compile(fd.fusion)
            return fd

        vars(cached).update(stats=self.stats, num_fusions=self.num_fusions)
        return cached
