"""What a launch leaves behind: a record of it, or a finding."""

from dataclasses import dataclass, field


class Finding(Exception):
    """A fault in a kernel or in its launch. The message starts with `kind`."""

    def __init__(self, kind, detail):
        super().__init__(f"{kind}: {detail}")
        self.kind = kind


@dataclass(frozen=True)
class Traffic:
    """A global buffer's accesses in one launch. `reads` and `writes` count them by width."""

    base: int
    size: int
    reads: dict[int, int]
    writes: dict[int, int]

    @property
    def bytes_read(self):
        return sum(width * count for width, count in self.reads.items())

    @property
    def bytes_written(self):
        return sum(width * count for width, count in self.writes.items())


@dataclass(frozen=True)
class Launch:
    entry: str
    source: str = field(repr=False)
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    dynamic_shared_bytes: int
    stream: int
    traffic: tuple[Traffic, ...]  # in the order of the pointer arguments, each buffer once
    printed: str
    argument_bytes: tuple[int, ...]

    def traffic_of(self, tensor):
        base = tensor.untyped_storage().data_ptr()
        return {traffic.base: traffic for traffic in self.traffic}[base]
