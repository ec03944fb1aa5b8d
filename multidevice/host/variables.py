"""The variables of an emitted function that have a value for each step of a loop."""

from collections.abc import Callable, Sequence
from typing import Any

from shardfuse.ir.graph.loops import Scope, indices_of
from shardfuse.multidevice.host.host_ir import Drain, Post, Step, Wait, walk


class ByStep(dict[int, Any]):
    """In nested loops, its values are others of its kind."""

    def __missing__(self, step: int) -> "ByStep":
        self[step] = inner = ByStep()
        return inner

    def drain(self) -> None:
        """For the waits of a collective."""
        for wait in self.values():
            wait()
        self.clear()

    def settle(self) -> None:
        """Likewise, but each still gives its result."""
        self.update({step: _giving(wait()) for step, wait in self.items()})


def _giving(result: object) -> Callable[[], object]:
    return lambda: result


def wait_name(post: Post) -> str:
    return f"wait{post.communication.expr.number}"


def indexed_variables(steps: Sequence[Step]) -> dict[str, tuple[str, ...]]:
    """Those that are used outside the task that makes them, each with its indices."""
    made_in: dict[str, Scope] = {}
    indexed = {}
    for scope, step in walk(steps):
        names = [buffer.name for buffer in step.buffers]
        if isinstance(step, Post | Wait | Drain):
            names.append(wait_name(step if isinstance(step, Post) else step.post))
        made = step.post.written if isinstance(step, Wait) else getattr(step, "written", ())
        for buffer in () if isinstance(step, Post) else made:
            made_in.setdefault(buffer.name, scope)
        if isinstance(step, Post):
            made_in[wait_name(step)] = scope
        for name in names:
            if (own := made_in.get(name)) and scope[: len(own)] != own:
                indexed[name] = indices_of(own)
    return indexed
