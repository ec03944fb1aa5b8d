"""What a caller may ask of a plan, and of how it is run."""

from dataclasses import dataclass, field

from shardfuse.ir.dtypes import DataType
from shardfuse.multidevice.cluster import Cluster, nominal_cluster
from shardfuse.multidevice.handoffs import Handoffs

AUTO, RING = "auto", "ring"
ONE_F_ONE_B, ZERO_BUBBLE = SCHEDULES = "1f1b", "zero_bubble"
ONE_CPU = nominal_cluster(is_gpu=False)


@dataclass(frozen=True)
class PlanOptions:
    # AUTO, RING, or a number of chunks, for each collective that is next to a matrix product.
    overlap: int | str = 1
    cluster: Cluster = ONE_CPU
    # If more than 1, the stream axes are a batch's, and their steps end one by one.
    microbatches: int = 1
    schedule: str = ONE_F_ONE_B
    # The type in which the ranks' parts of a half product are added.
    partial_dtype: DataType = DataType.Float
    cuda_graph: bool = False
    handoffs: Handoffs = field(default_factory=Handoffs)
    # The positions of inputs that are the call's own aliases. It empties each after its last use.
    donated: tuple[int, ...] = ()
    # The positions of outputs that no user gets as plain tensors, and so never resizes.
    internal: tuple[int, ...] = ()
    # For the programs that move a Courier's tensors. Such a one pauses before its first wait, adds
    # halves as halves, and leaves it to its caller to see that the ranks agree.
    is_errand: bool = False
