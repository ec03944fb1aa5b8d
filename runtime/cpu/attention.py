"""Attention with no mask but the causal one, by routines of our own, where torch's is slow."""

import ctypes
import math
from collections.abc import Callable, Sequence

import torch

from shardfuse.ir import ops
from shardfuse.ir.extent import evaluate, evaluate_all, row_major_strides
from shardfuse.ir.ops.attention_roles import operand_roles
from shardfuse.ir.ops.attrs import AttentionAttrs
from shardfuse.runtime.cpu import routines
from shardfuse.runtime.cpu.memory import POOL, Pool
from shardfuse.runtime.kernels.kernel import Routine, Strided
from shardfuse.runtime.library.attention import scale_of

# The tiled routines work on 64 queries at a time, however few there are.
_FEWEST_QUERIES = 32
_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_BACKWARDS = (ops.ATTENTION_BACKWARD, ops.ATTENTION_BLOCK_BACKWARD)


def attention_routine(
    op: ops.Op,
    attrs: AttentionAttrs,
    operands: Sequence[Strided],
    results: Sequence[Strided],
    load: routines.Load,
    pool: Pool,
) -> Routine | None:
    """A routine is loaded even where it is not used, so that no later size has to compile."""
    query, key, value = operands[:3]
    is_backward = op in _BACKWARDS
    roles = operand_roles(len(operands), is_backward, bool(attrs.dropout))
    is_plain = roles[-1] == ("logsumexp" if is_backward else "value") and "mask" not in roles
    if not (is_plain and query.dtype in _TYPES and routines.processor().is_mkl_slow):
        return None
    tiled = load("attention_backward" if is_backward else "attention")
    single = load("one_query") if op is ops.ATTENTION and len(results) == 1 else None
    work = math.prod(query.shape) * key.shape[-2]
    if not work or not value.shape[-1]:
        return None
    if query.shape[-2] >= _FEWEST_QUERIES and work >= routines.MIN_WORK:
        return (_backward if is_backward else _forward)(attrs, operands, results, tiled, pool)
    lies_along_depth = all(x.strides[-1] == 1 for x in (*operands, *results))
    if single and query.shape[-2] == 1 and work < routines.MIN_WORK and lies_along_depth:
        return _one_query(attrs, operands, results[0], single, pool) if _sees(attrs) else None
    return None


def _sees(attrs: AttentionAttrs) -> bool:
    """Whether the first query sees a key."""
    return not attrs.causal or evaluate(attrs.diagonal, {}) >= 0


def _one_query(
    attrs: AttentionAttrs, operands: Sequence[Strided], result: Strided, address: int, pool: Pool
) -> Routine:
    run = _bound(address, attrs, [*operands, result], 4, ctypes.c_int64)
    empty, scale = routines.allocator(result, pool), scale_of(attrs, operands[0].shape[-1])
    dtype = _TYPES.index(result.dtype)

    def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> list[torch.Tensor]:
        output = empty()
        run(query.data_ptr(), key.data_ptr(), value.data_ptr(), output.data_ptr(), scale, dtype)
        return [output]

    return attend


def _forward(
    attrs: AttentionAttrs,
    operands: Sequence[Strided],
    results: Sequence[Strided],
    address: int,
    pool: Pool,
) -> Routine:
    given, made = list(map(_widened, operands)), [_written(results[0])]
    run = _bound(address, attrs, [*given, *made], 5)
    made.append(_dense(operands[0].shape[:-1]))
    scale = scale_of(attrs, operands[0].shape[-1])
    return _in_float32(lambda *pointers: run(*pointers, scale), operands, made, results, pool)


def _backward(
    attrs: AttentionAttrs,
    operands: Sequence[Strided],
    results: Sequence[Strided],
    address: int,
    pool: Pool,
) -> Routine | None:
    *given, sums = map(_widened, operands)
    query, key, value = (x.shape for x in operands[:3])
    is_grouped = query[:-2] != key[:-2]
    if key[:-2] != value[:-2] or (is_grouped and key[:-2] != (*query[:-3], 1)):
        return None
    made = [*map(_written, results), *(_dense(x.shape) for x in operands[len(results) : 3])]
    column = Strided((*sums.shape, 1), (*sums.strides, 1), sums.dtype)
    run = _bound(address, attrs, [*given, column, *made], 9, ctypes.c_int64)
    scalars = scale_of(attrs, query[-1]), query[-3] if is_grouped else 1
    return _in_float32(lambda *pointers: run(*pointers, *scalars), operands, made, results, pool)


def _in_float32(
    run: Callable[..., None],
    operands: Sequence[Strided],
    made: Sequence[Strided],
    results: Sequence[Strided],
    pool: Pool,
) -> Routine:
    """`run` takes pointers to the operands, `_widened`, and then to what it has `made`."""

    def converter(held: Strided, wanted: Strided, pool: Pool) -> Callable[..., torch.Tensor]:
        if held == wanted:
            return lambda tensor: tensor
        empty = routines.allocator(wanted, pool)
        return lambda tensor: empty().copy_(tensor)

    before = [converter(x, _widened(x), POOL) for x in operands]
    after = [converter(x, y, pool) for x, y in zip(made, results, strict=False)]
    empties = [routines.allocator(x, pool if x in results else POOL) for x in made]

    def routine(*given: torch.Tensor) -> list[torch.Tensor]:
        wide = [convert(tensor) for convert, tensor in zip(before, given, strict=True)]
        outputs = [empty() for empty in empties]
        run(*(tensor.data_ptr() for tensor in (*wide, *outputs)))
        return [convert(tensor) for convert, tensor in zip(after, outputs, strict=False)]

    return routine


def _widened(operand: Strided) -> Strided:
    return operand if operand.dtype is torch.float32 else _dense(operand.shape)


def _written(result: Strided) -> Strided:
    return _widened(result) if result.strides[-1] == 1 else _dense(result.shape)


def _dense(shape: tuple[int, ...]) -> Strided:
    return Strided(shape, evaluate_all(row_major_strides(shape), {}), torch.float32)


def _bound(
    address: int, attrs: AttentionAttrs, tensors: Sequence[Strided], pointers: int, *more: object
) -> Callable[..., None]:
    """With the sizes that heads.h describes. The pointers are followed by the scale."""
    (*heads, queries, depth), (keys, value_depth) = tensors[0].shape, tensors[2].shape[-2:]
    diagonal = evaluate(attrs.diagonal, {}) if attrs.causal else keys
    sizes = [queries, keys, depth, value_depth, diagonal, len(heads), *heads]
    for shape, strides, _ in tensors:  # an axis of one head broadcasts
        sizes += [*(0 if n == 1 else step for n, step in zip(shape[:-2], strides, strict=False))]
        sizes += strides[-2:]
    work = math.prod(tensors[0].shape) * keys
    return routines.bound(address, sizes, work, pointers, ctypes.c_double, *more)
