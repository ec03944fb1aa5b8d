"""torch's private and experimental names for symbolic sizes. They take seconds to import."""

from torch._dynamo.source import ConstantSource, EphemeralSource
from torch.fx.experimental.symbolic_shapes import (
    SYMPY_INTERP,
    DimDynamic,
    ShapeEnv,
    statically_known_true,
)
from torch.utils._sympy.functions import FloorDiv, Mod, PythonMod
from torch.utils._sympy.printers import PythonPrinter
