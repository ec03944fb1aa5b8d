"""CUDA graphs for CPU tensors. As a real one, it freezes addresses, and keeps no memory alive."""

import ctypes

import torch
from torch.utils._pytree import tree_map_only


def _span(tensor):
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * bool(tensor.numel())


def _at_its_address(tensor):
    if not tensor.numel():
        return torch.empty_like(tensor)
    memory = (ctypes.c_byte * (_span(tensor) * tensor.itemsize)).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())


def _copy(tensor):
    return tensor.as_strided([_span(tensor)], [1]).clone().as_strided(tensor.shape, tensor.stride())


class Recorder:
    def __init__(self):
        self.captures = self.replays = 0

    def capture(self, work):
        """A capture runs nothing, so the shapes of the results come from copies of the inputs."""
        self.captures += 1
        run, frozen = work.func, tree_map_only(torch.Tensor, _at_its_address, work.args)
        outputs = list(map(_copy, run(*tree_map_only(torch.Tensor, _copy, frozen))))
        for output in outputs:
            output.untyped_storage().fill_(0xFF)

        def replay():
            self.replays += 1
            for output, result in zip(outputs, run(*frozen), strict=True):
                output.as_strided([_span(output)], [1]).copy_(
                    result.as_strided([_span(result)], [1])
                )

        return replay, outputs
