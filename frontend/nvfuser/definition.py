"""`FusionDefinition`: record a program once, then run it on any sizes that fit."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NoReturn, Self

import torch

from shardfuse.errors import DefinitionError, ShardfuseError
from shardfuse.frontend.nvfuser.descriptor import Descriptor
from shardfuse.frontend.nvfuser.executor_cache import Device, FusionExecutorCache, flattened
from shardfuse.frontend.nvfuser.fusion import Fusion, FusionGuard, operators_of, translate_fusion
from shardfuse.frontend.nvfuser.hand_scheduling import refuse
from shardfuse.frontend.nvfuser.repro.calls import RecordedCall
from shardfuse.frontend.nvfuser.repro.script import call_source, repro_script
from shardfuse.frontend.nvfuser.validation import validate_against, validate_op_by_op
from shardfuse.frontend.ops.recorder import Operand, check_dtype, constant, user_line
from shardfuse.ir.dtypes import DataType, Number
from shardfuse.ir.extent import symbol
from shardfuse.ir.graph import fusion as ir
from shardfuse.ir.graph.tensor_view import TensorView
from shardfuse.ir.graph.values import Scalar
from shardfuse.multidevice.diagnostics.explain import Plan
from shardfuse.runtime.torch_types import DATA_TYPES
from shardfuse.segmenter import SegmentedFusion


class FusionDefinition:
    """With `beside`, its Fusion shares that one's container, so that their names never clash."""

    _fec: FusionExecutorCache | None
    _saved_call: str | None

    def __init__(self, *, beside: ir.Fusion | None = None) -> None:
        self._container = None if beside is None else beside.container
        self._guards: list[FusionGuard] = []
        self.ops = operators_of(lambda: self._recorded)
        self._start_fusion()

    def __enter__(self) -> Self:
        """Starts a new Fusion, and makes it the current one."""
        self._start_fusion()
        self._guards.append(FusionGuard(self._recorded))
        return self

    def __exit__(self, *error: object) -> None:
        self._guards.pop().__exit__()

    def __repr__(self) -> str:
        return translate_fusion(self._recorded)

    @property
    def fusion(self) -> Fusion:
        return self._recorded

    @property
    def fec(self) -> FusionExecutorCache:
        """As in nvFuser it is missing at first, which is how callers tell whether to assign one."""
        if self._fec is None:
            raise AttributeError(
                "fd.fec is made by the first execute; call that, or FusionExecutorCache(fd.fusion)"
            )
        return self._executor_cache()

    @fec.setter
    def fec(self, cache: FusionExecutorCache) -> None:
        self._fec, self._fec_revision = cache, self._recorded.container.revision

    @property
    def sched(self) -> NoReturn:
        refuse("fd.sched")

    def manual_execute(self, *arguments: object, **named: object) -> NoReturn:
        refuse("fd.manual_execute")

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
        A contiguity of None, or a stride of 0, declares an expanded axis. Other than that,
        contiguity and order promise nothing that is relied on: a call's real strides are read.
        """
        if not isinstance(contiguity, bool) and any(type(entry) is int for entry in contiguity):
            # The second form, given by position: (sizes, strides, dtype, static_sizes, is_cpu).
            static_sizes, is_cpu = static_sizes or is_cpu, bool(stride_order)
            strides = [entry or 0 for entry in contiguity]
        if (given := shape if sizes is None else sizes) is None:
            raise TypeError("define_tensor needs a shape, such as [-1, 768]")
        if strides is not None:
            descriptor = Descriptor.measured(given, strides, static_sizes)
        elif sizes is None:
            descriptor = Descriptor.declared(given, contiguity, stride_order)
        else:
            raise TypeError("define_tensor needs strides with sizes; or pass a shape alone")
        if is_cpu and descriptor.shape:
            raise DefinitionError(
                f"define_tensor at {user_line()}: is_cpu=True is for 0-d tensors; drop it"
            )
        return self._add_tensor(descriptor, check_dtype(dtype), is_cpu)

    def from_pytorch(self, tensor: torch.Tensor, static_sizes: bool = False) -> TensorView:
        if tensor.dtype not in DATA_TYPES:
            names = ", ".join(map(str, DATA_TYPES))
            raise DefinitionError(
                f"{tensor.dtype} at {user_line()} is not supported; use one of {names}"
            )
        return self.define_tensor(
            sizes=tensor.shape,
            strides=tensor.stride(),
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
        fusion, dtype = self._recorded, None if dtype is DataType.Null else dtype
        if value is not None:
            return constant(fusion, value, dtype)
        scalar = Scalar(fusion.container, check_dtype(dtype or DataType.Double))
        fusion.add_input(fusion.adopt(scalar))
        fusion._log(RecordedCall.of("define_scalar", scalar, None, dtype=scalar.data_type))
        return scalar

    def define_vector(self, size: int) -> list[Scalar]:
        return [self.define_scalar(DataType.Int) for _ in range(size)]

    def add_output(self, output: Operand, alias_input: TensorView | None = None) -> None:
        """With `alias_input`, the value is written into that input, and is not returned.

        A scalar comes back as a 0-d tensor.
        """
        self._recorded.add_output(output, alias_input)

    def execute(
        self,
        inputs: Iterable[object],
        *,
        device: Device = None,
        save_repro_inputs: bool = False,
        _enable_options: Sequence[str] = (),
        _disable_options: Sequence[str] = (),
    ) -> list[torch.Tensor]:
        """Takes and returns this rank's shards. Every rank of the job makes the same calls."""
        if save_repro_inputs:
            inputs = flattened(inputs)
            options = {"_enable_options": _enable_options, "_disable_options": _disable_options}
            given = {name: names for name, names in options.items() if names}
            self._saved_call = call_source(self._recorded, inputs, given)
        return self._executor_cache().execute(
            inputs,
            device=device,
            _enable_options=_enable_options,
            _disable_options=_disable_options,
        )

    def validate(
        self,
        inputs: Iterable[object],
        reference_outputs: Sequence[torch.Tensor] | None = None,
        device: Device = None,
        **kwargs: Any,
    ) -> list[torch.Tensor]:
        """Executes, and raises unless the outputs match the references, or else torch's own ops."""
        inputs = flattened(inputs)
        execute = partial(self.execute, inputs, device=device, **kwargs)
        if reference_outputs is None:
            return validate_op_by_op(self._executor_cache(), execute, inputs)
        return validate_against(self._executor_cache(), execute, reference_outputs)

    def explain(self, inputs: Iterable[object]) -> Plan:
        """What `execute` would do on this rank. Meta tensors will do as inputs."""
        return self._executor_cache().explain(inputs)

    def check(self, inputs: Iterable[object]) -> None:
        """Runs sharded and on one device, and raises at the first value that differs."""
        self._executor_cache().check(inputs)

    def segment(self, inputs: Iterable[object]) -> SegmentedFusion:
        """The groups, to draw or save: kernels, or with a mesh, compute and communication."""
        return self._executor_cache().segment(inputs)

    def repro_script_for(self, inputs: Iterable[object] | None = None) -> str:
        """A script that defines and shards this fusion, and runs it on inputs like those given."""
        fusion = self._recorded
        call = "" if inputs is None else call_source(fusion, flattened(inputs), {})
        return repro_script(fusion, fusion._logged_calls(), call)

    def last_repro_script(self) -> str:
        if self._saved_call is None:
            raise ShardfuseError(
                "no inputs were saved; call fd.execute(inputs, save_repro_inputs=True) first"
            )
        return repro_script(self._recorded, self._recorded._logged_calls(), self._saved_call)

    def _start_fusion(self) -> None:
        # Nothing reads `_fusion`: it is there for nvFuser's callers to delete.
        self._recorded = self._fusion = Fusion(self._container)
        self._fec = None
        self._saved_call = None

    def _executor_cache(self) -> FusionExecutorCache:
        """An assigned one may be shared with other definitions, so an edit leaves it behind."""
        fusion, cache = self._recorded, self._fec
        if cache is None or (
            cache.fusion() is not fusion and self._fec_revision != fusion.container.revision
        ):
            self.fec = cache = FusionExecutorCache(fusion)
        return cache

    def _add_tensor(self, descriptor: Descriptor, dtype: DataType, is_cpu: bool) -> TensorView:
        fusion, shape = self._recorded, descriptor.shape
        extents = (
            symbol(f"i{fusion.container.next_number('size')}") if n < 0 else n for n in shape
        )
        tensor = fusion.new_tensor(dtype, tuple(extents))
        tensor.is_host_scalar = is_cpu
        for axis in descriptor.expanded_axes:
            tensor.axes[axis].expanded = True
        fusion.add_input(tensor)
        named = {"shape": shape, "contiguity": descriptor.contiguity, "dtype": dtype}
        order = {} if descriptor.is_row_major else {"stride_order": descriptor.stride_order}
        fusion._log(RecordedCall.of("define_tensor", tensor, **named, is_cpu=is_cpu, **order))
        return tensor
