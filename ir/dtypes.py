"""Element types."""

import math
from enum import Enum, IntEnum


class Kind(IntEnum):
    """Classes of type, in the order of promotion."""

    BOOL = 0
    INTEGER = 1
    FLOATING = 2
    UNSUPPORTED = 3


class DataType(Enum):
    """nvFuser's types. A value holds the printed name, the kind and the bytes of an element."""

    Double = ("double", Kind.FLOATING, 8)
    Float = ("float", Kind.FLOATING, 4)
    Half = ("__half", Kind.FLOATING, 2)
    BFloat16 = ("__bfloat", Kind.FLOATING, 2)
    Int = ("int64_t", Kind.INTEGER, 8)
    Int32 = ("int", Kind.INTEGER, 4)
    UInt64 = ("uint64_t", Kind.INTEGER, 8)
    Index = ("nvfuser_index_t", Kind.INTEGER, 8)
    Bool = ("bool", Kind.BOOL, 1)
    ComplexFloat = ("std::complex<float>", Kind.UNSUPPORTED, 8)
    ComplexDouble = ("std::complex<double>", Kind.UNSUPPORTED, 16)
    Float8_e4m3fn = ("__e4m3", Kind.UNSUPPORTED, 1)
    Float8_e5m2 = ("__e5m2", Kind.UNSUPPORTED, 1)
    Float8_e8m0fnu = ("__e8m0", Kind.UNSUPPORTED, 1)
    Float4_e2m1fn = ("__e2m1", Kind.UNSUPPORTED, 1)
    Float4_e2m1fn_x2 = ("__e2m1x2", Kind.UNSUPPORTED, 1)
    Null = ("null", Kind.UNSUPPORTED, 0)

    def __init__(self, label: str, kind: Kind, itemsize: int) -> None:
        self.label = label
        self.kind = kind
        self.itemsize = itemsize

    def __repr__(self) -> str:
        return str(self)

    @property
    def is_floating(self) -> bool:
        return self.kind is Kind.FLOATING

    @property
    def widened(self) -> "DataType":
        """The type that arithmetic on this one is done in."""
        return DataType.Float if self in (DataType.Half, DataType.BFloat16) else self

    @property
    def limits(self) -> tuple[float, float]:
        """The lowest and the highest value."""
        if self.kind is not Kind.INTEGER:
            return (False, True) if self.kind is Kind.BOOL else (-math.inf, math.inf)
        count = 1 << 8 * self.itemsize
        lowest = 0 if self is DataType.UInt64 else -count // 2
        return lowest, lowest + count - 1


Number = bool | int | float
