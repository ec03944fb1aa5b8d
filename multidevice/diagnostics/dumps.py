"""The text of those dumps that no class prints for itself."""

from collections.abc import Sequence

import torch

from shardfuse.codegen.cpu import schedule_cpu
from shardfuse.codegen.cuda.schedule import schedule_cuda
from shardfuse.errors import DefinitionError
from shardfuse.ir.extent import Sizes
from shardfuse.ir.graph.fusion import Fusion
from shardfuse.multidevice.host.host_ir import HostProgram, walk
from shardfuse.runtime.cuda.backend import gpu_of
from shardfuse.runtime.scheduling.steps import Launch


def python_definition(fusion: object) -> str:
    """Only a front end's Fusion remembers the calls that made it."""
    try:
        return str(getattr(fusion, "_python_definition")())  # noqa: B009
    except (AttributeError, DefinitionError):
        return "# This fusion was not recorded through a FusionDefinition; see fusion_ir_original."


def fusion_arguments(fusion: Fusion, inputs: Sequence[object], sizes: Sizes) -> str:
    def describe(given: object) -> str:
        if not isinstance(given, torch.Tensor):
            return repr(given)
        return f"{given.dtype}{list(given.shape)}, strides {list(given.stride())}, {given.device}"

    pairs = zip(fusion.inputs(), inputs, strict=True)
    lines = [f"{value.name}: {describe(given)}" for value, given in pairs]
    return "\n".join([*lines, *(f"{name} = {size}" for name, size in sizes.items())])


def launch_parameters(program: HostProgram, sizes: Sizes, device: torch.device) -> str:
    def parameters(step: Launch) -> object:
        if device.type == "cuda":
            return schedule_cuda(step.kernel.nest, sizes, gpu_of(device))
        return schedule_cpu(step.kernel.nest, sizes)

    launches = (step for _, step in walk(program.steps) if isinstance(step, Launch))
    return "\n".join(f"{step}\n  {parameters(step)}" for step in launches)
