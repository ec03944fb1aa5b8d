"""Element types."""

import math
from enum import Enum, IntEnum


class Kind(IntEnum):
    """Classes of type, in the order of promotion."""

    BOOL = 0
    INTEGER = 1
    FLOATING = 2
    COMPLEX = 3
    UNSUPPORTED = 4


class DataType(Enum):
    """nvFuser's types, and torch's small integers.

    A value holds the printed name, the kind and the bytes of an element.
    """

    Double = ("double", Kind.FLOATING, 8)
    Float = ("float", Kind.FLOATING, 4)
    Half = ("__half", Kind.FLOATING, 2)
    BFloat16 = ("__bfloat", Kind.FLOATING, 2)
    Int = ("int64_t", Kind.INTEGER, 8)
    Int32 = ("int", Kind.INTEGER, 4)
    Int16 = ("int16_t", Kind.INTEGER, 2)
    Int8 = ("int8_t", Kind.INTEGER, 1)
    UInt8 = ("uint8_t", Kind.INTEGER, 1)
    UInt64 = ("uint64_t", Kind.INTEGER, 8)
    Index = ("nvfuser_index_t", Kind.INTEGER, 8)
    Bool = ("bool", Kind.BOOL, 1)
    ComplexFloat = ("std::complex<float>", Kind.COMPLEX, 8)
    ComplexDouble = ("std::complex<double>", Kind.COMPLEX, 16)
    Float8_e4m3fn = ("__e4m3", Kind.FLOATING, 1)
    Float8_e5m2 = ("__e5m2", Kind.FLOATING, 1)
    Float8_e8m0fnu = ("__e8m0", Kind.FLOATING, 1)
    Float4_e2m1fn = ("__e2m1", Kind.UNSUPPORTED, 1)
    Float4_e2m1fn_x2 = ("__e2m1x2", Kind.UNSUPPORTED, 1)
    Null = ("null", Kind.UNSUPPORTED, 0)

    def __init__(self, label: str, kind: Kind, itemsize: int) -> None:
        self.label = label
        self.kind = kind
        self.itemsize = itemsize

    __hash__ = object.__hash__  # Enum's runs Python, and types are in most keys

    def __repr__(self) -> str:
        return str(self)

    @property
    def is_floating(self) -> bool:
        return self.kind is Kind.FLOATING

    @property
    def is_half(self) -> bool:
        return self.is_floating and self.itemsize == 2

    @property
    def is_float8(self) -> bool:
        return self.is_floating and self.itemsize == 1

    @property
    def is_complex(self) -> bool:
        return self.kind is Kind.COMPLEX

    @property
    def is_inexact(self) -> bool:
        return self.is_floating or self.is_complex

    @property
    def is_small_integer(self) -> bool:
        """Too narrow for atomics, and for some libraries' collectives."""
        return self.kind is Kind.INTEGER and self.itemsize < 4

    @property
    def real(self) -> "DataType":
        """The type of a complex type's parts. Any other is its own."""
        parts = {DataType.ComplexFloat: DataType.Float, DataType.ComplexDouble: DataType.Double}
        return parts.get(self, self)

    @property
    def complex(self) -> "DataType":
        """The narrowest complex type that holds an inexact one."""
        return DataType.ComplexDouble if self.real is DataType.Double else DataType.ComplexFloat

    @property
    def bits(self) -> "DataType":
        """The signed integer type of the same size."""
        sizes = {1: DataType.Int8, 2: DataType.Int16, 4: DataType.Int32, 8: DataType.Int}
        return sizes[self.itemsize]

    @property
    def widened(self) -> "DataType":
        """The type that arithmetic on this one is done in."""
        return DataType.Float if self.is_floating and self.itemsize < 4 else self

    @property
    def limits(self) -> tuple[float, float]:
        """The lowest and the highest value."""
        if self is DataType.Float8_e4m3fn:
            return -448.0, 448.0
        if self is DataType.Float8_e8m0fnu:
            return 2.0**-127, 2.0**127
        if self.kind is not Kind.INTEGER:
            return (False, True) if self.kind is Kind.BOOL else (-math.inf, math.inf)
        count = 1 << 8 * self.itemsize
        lowest = 0 if self in (DataType.UInt8, DataType.UInt64) else -count // 2
        return lowest, lowest + count - 1


Number = bool | int | float | complex
