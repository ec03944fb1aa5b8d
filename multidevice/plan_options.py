"""What a caller may ask of a plan, and of how it is run."""

from dataclasses import dataclass

from shardfuse.ir.dtypes import DataType

AUTO, RING = "auto", "ring"


@dataclass(frozen=True)
class Rates:
    """Nominal, never timed, as every rank must make the same choice."""

    flops: float
    half_flops: float
    memory: float  # bytes a second
    link: float
    chunk_seconds: float  # to launch one more product and one more collective


@dataclass(frozen=True)
class PlanOptions:
    # AUTO, RING, or a number of chunks, for each collective that is next to a matrix product.
    overlap: int | str = 1
    rates: Rates | None = None
    # If more than 1, the stream axes are a batch's, and their steps end one by one.
    microbatches: int = 1
    # The type in which the ranks' parts of a half product are added.
    partial_dtype: DataType = DataType.Float
    cuda_graph: bool = False
