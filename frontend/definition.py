"""`FusionDefinition`: record a program once, then run it on any sizes that fit."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Self

import torch

from shardfuse.errors import DefinitionError
from shardfuse.frontend.operators import Operators
from shardfuse.frontend.recorder import Operand, check_dtype, constant, user_line
from shardfuse.ir import fusion as ir
from shardfuse.ir.dtypes import DataType, Number
from shardfuse.ir.extent import symbol
from shardfuse.ir.printer import print_math
from shardfuse.ir.tensor_view import TensorView
from shardfuse.ir.values import Scalar
from shardfuse.multidevice.executor import Executor
from shardfuse.multidevice.plan import Plan
from shardfuse.multidevice.sharding import Sharding
from shardfuse.options import DISABLES, ENABLES, check_names
from shardfuse.runtime.torch_types import DATA_TYPES
from shardfuse.segmenter import SegmentCandidateFinderOptions, SegmentedFusion

Device = int | str | torch.device | None


class Fusion(ir.Fusion):
    def print_math(self) -> str:
        return print_math(self)


class FusionExecutorCache:
    """A Fusion's plans. They are made again if its ops or shardings change.

    A SegmentedFusion, such as a loaded one, runs in the groups that it has.
    """

    def __init__(
        self,
        fusion: ir.Fusion | SegmentedFusion,
        options: SegmentCandidateFinderOptions | None = None,
    ) -> None:
        self._source = fusion
        self._fusion = fusion if isinstance(fusion, ir.Fusion) else fusion.fusion
        self._options = options
        self._revision: int | None = None

    def fusion(self) -> ir.Fusion:
        return self._fusion

    def execute(
        self,
        inputs: Iterable[object],
        *,
        device: Device = None,
        _enable_options: Sequence[str] = (),
        _disable_options: Sequence[str] = (),
    ) -> list[torch.Tensor]:
        switches: tuple[str, ...] = ()
        if _enable_options or _disable_options:
            enabled = check_names("_enable_options", _enable_options, ENABLES)
            switches = (
                *sorted(enabled | check_names("_disable_options", _disable_options, DISABLES)),
            )
        return self._current().run(_flattened(inputs), _device(device), switches)

    def explain(self, inputs: Iterable[object]) -> Plan:
        return self._current().explain(_flattened(inputs))

    def segment(self, inputs: Iterable[object]) -> SegmentedFusion:
        return self._current().segment(_flattened(inputs))

    def get_output_shardings(self) -> list[Sharding]:
        return list(map(Sharding, self._current().output_layouts()))

    def _current(self) -> Executor:
        if self._revision != self._fusion.container.revision:
            if not self._fusion.outputs():
                raise NotImplementedError("the fusion has no outputs; call fd.add_output(tensor)")
            self._executor = Executor(self._source, segmenter_options=self._options)
            self._revision = self._fusion.container.revision
        return self._executor


class FusionDefinition:
    """With `beside`, its Fusion shares that one's container, so that their names never clash."""

    def __init__(self, *, beside: ir.Fusion | None = None) -> None:
        self._beside = beside
        self._fusion = Fusion(None if beside is None else beside.container)
        self.ops = Operators(self._fusion)
        self.fec = FusionExecutorCache(self._fusion)

    def __enter__(self) -> Self:
        """Starts a new Fusion."""
        FusionDefinition.__init__(self, beside=self._beside)
        return self

    def __exit__(self, *error: object) -> None:
        pass

    @property
    def fusion(self) -> Fusion:
        return self._fusion

    def define_tensor(
        self,
        shape: Sequence[int] | None = None,
        contiguity: bool | Sequence[int | None] = False,
        dtype: DataType = DataType.Float,
        is_cpu: bool = False,
        stride_order: Sequence[int] = (),
        *,
        sizes: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
        static_sizes: bool = False,
    ) -> TensorView:
        """Adds an input of this global shape: -1 is a size known at run time, and 1 broadcasts.

        Given `sizes` and `strides`, sizes other than 1 become -1, unless `static_sizes`.
        Contiguity and order promise nothing that is relied on: a call's real strides are read.
        """
        if not isinstance(contiguity, bool) and any(type(entry) is int for entry in contiguity):
            # The second form, given by position: (sizes, strides, dtype, static_sizes, is_cpu).
            sizes, static_sizes, is_cpu = shape, static_sizes or is_cpu, bool(stride_order)
            strides, contiguity, stride_order = [entry or 0 for entry in contiguity], False, ()
        if sizes is not None:
            shape = [size if static_sizes or size == 1 else -1 for size in sizes]
        if shape is None:
            raise TypeError("define_tensor needs a shape, such as [-1, 768]")
        shape = list(map(operator.index, shape))
        problem = _problem_with_descriptor(shape, contiguity, stride_order, strides, is_cpu)
        if problem is not None:
            raise DefinitionError(f"define_tensor at {user_line()}: {problem}")
        container = self._fusion.container
        extents = (symbol(f"i{container.next_number('size')}") if n == -1 else n for n in shape)
        tensor = self._fusion.new_tensor(check_dtype(dtype), tuple(extents))
        tensor.is_host_scalar = is_cpu
        self._fusion.add_input(tensor)
        return tensor

    def from_pytorch(self, tensor: torch.Tensor, static_sizes: bool = False) -> TensorView:
        if tensor.dtype not in DATA_TYPES:
            names = ", ".join(map(str, DATA_TYPES))
            raise DefinitionError(
                f"{tensor.dtype} at {user_line()} is not supported; use one of {names}"
            )
        return self.define_tensor(
            sizes=tensor.shape,
            dtype=DATA_TYPES[tensor.dtype],
            static_sizes=static_sizes,
            is_cpu=tensor.is_cpu and tensor.ndim == 0,
        )

    def define_scalar(
        self, value: Number | DataType | None = None, dtype: DataType | None = None
    ) -> Scalar:
        """A constant; or, with no value, an input."""
        if isinstance(value, DataType):
            value, dtype = None, value
        dtype = None if dtype is DataType.Null else dtype
        if value is not None:
            return constant(self._fusion, value, dtype)
        scalar = Scalar(self._fusion.container, check_dtype(dtype or DataType.Double))
        self._fusion.add_input(self._fusion.adopt(scalar))
        return scalar

    def define_vector(self, size: int) -> list[Scalar]:
        return [self.define_scalar(DataType.Int) for _ in range(size)]

    def add_output(self, output: Operand, alias_input: TensorView | None = None) -> None:
        """With `alias_input`, the value is written into that input, and is not returned.

        A scalar comes back as a 0-d tensor.
        """
        value = self.ops._value(output)
        tensor = (
            value if isinstance(value, TensorView) else self.ops.full([], value, value.data_type)
        )
        self._fusion.add_output(self.ops._assign(tensor, alias_input) if alias_input else tensor)

    def execute(
        self,
        inputs: Iterable[object],
        *,
        device: Device = None,
        _enable_options: Sequence[str] = (),
        _disable_options: Sequence[str] = (),
    ) -> list[torch.Tensor]:
        """Takes and returns this rank's shards. Every rank of the job makes the same calls."""
        return self.fec.execute(
            inputs,
            device=device,
            _enable_options=_enable_options,
            _disable_options=_disable_options,
        )

    def explain(self, inputs: Iterable[object]) -> Plan:
        """What `execute` would do on this rank. Meta tensors will do as inputs."""
        return self.fec.explain(inputs)

    def segment(self, inputs: Iterable[object]) -> SegmentedFusion:
        """The groups, to draw or save: kernels, or with a mesh, compute and communication."""
        return self.fec.segment(inputs)


def _problem_with_descriptor(
    shape: Sequence[int],
    contiguity: bool | Sequence[object],
    stride_order: Sequence[int],
    strides: Sequence[int] | None,
    is_cpu: bool,
) -> str | None:
    if any(size < -1 for size in shape):
        return f"{shape} has a size below -1; use -1 for a size known at run time"
    for name, entries in (("contiguity", contiguity), ("strides", strides)):
        if isinstance(entries, Sequence) and len(entries) != len(shape):
            return f"{name} has {len(entries)} entries; give one for each axis of {shape}"
    if stride_order and sorted(stride_order) != list(range(len(shape))):
        return f"stride_order {stride_order} must hold each of 0 to {len(shape) - 1} once"
    return "is_cpu=True is for 0-d tensors; drop it" if is_cpu and shape else None


def _flattened(inputs: Iterable[object]) -> list[object]:
    if isinstance(inputs, torch.Tensor):
        raise TypeError("inputs must be a list; write [tensor]")
    flat: list[object] = []
    for item in inputs:
        flat += item if isinstance(item, list | tuple) else (item,)
    return flat


def _device(device: Device) -> torch.device | None:
    if device is None:
        return None
    return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
