"""The inputs and outputs of a part of a capture, and where each is to lie."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from shardfuse.frontend.pytorch.graph.nodes import Value
from shardfuse.frontend.pytorch.placed import Distribution
from shardfuse.frontend.pytorch.specs import P
from shardfuse.multidevice.execution.listing import Order
from shardfuse.multidevice.handoffs import Tag
from shardfuse.multidevice.plan_options import PlanOptions


class Want(Enum):
    WHOLE = auto()  # on every rank of the job
    PROPAGATED = auto()
    SAVED = auto()  # for the backward: as propagated, and free to share memory


@dataclass(frozen=True)
class Ports:
    inputs: Mapping[Value, Distribution | None]
    outputs: Sequence[tuple[Value, Want | P | Distribution]]
    updates: Mapping[Value, Value]
    source: str
    filled: Mapping[Value, int] = field(default_factory=dict)
    plan_options: PlanOptions = field(default_factory=PlanOptions)
    # The inputs among which to look for the batch, if there are microbatches.
    data: Collection[Value] = ()
    # The inputs that may be sent to another stage, as weights never are.
    activations: Collection[Value] = ()
    # Casts of inputs, each with its input. One that is stored in shards is cast and then gathered.
    casts: Mapping[Value, Value] = field(default_factory=dict)
    # What goes through a Courier: inputs, of which a call may leave out the last, and outputs.
    fetched: Mapping[Value, Tag] = field(default_factory=dict)
    delivered: Mapping[int, Tag] = field(default_factory=dict)
    # Inputs that a call passes as aliases of its own, so that they are freed as it goes.
    donated: Collection[Value] = ()
    is_backward: bool = False
    order: Order | None = None

    def is_internal(self, want: Want | P | Distribution) -> bool:
        return want is Want.SAVED or (self.is_backward and isinstance(want, Distribution))
