"""Each op against PyTorch: in each dtype it takes, dense, strided, and sharded on each axis."""

import random
from dataclasses import replace

import pytest
import torch

from shardfuse import FusionDefinition, ShardfuseError
from shardfuse.codegen.printing.spelling import REDUCERS, SPELLINGS
from shardfuse.ir import ops
from shardfuse.multidevice.simulator import simulate
from shardfuse.runtime.library.calls import LIBRARY
from shardfuse.runtime.reference.evaluate import evaluate_reference
from shardfuse.runtime.torch_types import DATA_TYPES
from tests.codegen.cuda.test_cuda import SMALL_GPU, check_arguments
from tests.emulator.driver import new_emulator
from tests.frontend.ops.op_rows import ALL, program_of
from tests.frontend.ops.op_table import ATTENTION_IN_A_RING, FAMILIES, ROWS
from tests.programs import run_on_rank, simulate_program

# Between them, these run every row.
FIRST_TYPES = {(f, row.takes[0]) for f in FAMILIES for row in FAMILIES[f] if row.takes}


def rows_of(family, dtype):
    return [row for row in FAMILIES[family] if dtype in row.takes]


def on_one_rank(program, **options):
    simulate(1, lambda communicator: run_on_rank(program, communicator, **options))


def check(rows, dtype, way):
    if way == "dense":
        on_one_rank(program_of(rows, dtype))
        program = program_of([replace(row, theirs=row.exact or row.theirs) for row in rows], dtype)
        found = evaluate_reference(program.fd.fusion, program.inputs)
        for output, expected in zip(found, program.expected, strict=True):
            torch.testing.assert_close(output, expected, equal_nan=True)
    elif way == "strided":
        on_one_rank(program_of(rows, dtype, strided=True))
    elif way == "cuda":
        emulator = new_emulator(SMALL_GPU)
        on_one_rank(program_of(rows, dtype), choose_backend=emulator.backend)
        check_arguments(emulator)
    else:
        simulate_program(program_of(rows, dtype, sharded_axis=int(way.removeprefix("axis"))), 2)


def ways_of(family):
    ndim = max(len(given.shape) for row in FAMILIES[family] for given in row.inputs)
    return ["dense", "strided", "cuda", *(f"axis{axis}" for axis in range(ndim))]


def cases():
    """The quick ones run each op once, the pointwise ones on CUDA too, and a sample of the rest."""
    every = [(f, t, way) for f in FAMILIES for t in ALL if rows_of(f, t) for way in ways_of(f)]
    quick = {(family, dtype, "dense") for family, dtype in FIRST_TYPES}
    quick |= {("unary", torch.float32, "cuda"), ("binary", torch.int8, "cuda")}
    quick |= set(random.Random(0).sample(every, 6))
    return [
        pytest.param(*case, marks=[] if case in quick else [pytest.mark.exhaustive])
        for case in every
    ]


@pytest.mark.parametrize(("family", "dtype", "way"), cases(), ids=str)
def test_against_torch(family, dtype, way):
    is_ring = (family, way) == ("attention", "axis2")
    rows = (
        [r for r in ATTENTION_IN_A_RING if dtype in r.takes] if is_ring else rows_of(family, dtype)
    )
    try:
        check(rows, dtype, way)
    except Exception as error:
        for row in rows:
            try:
                check([row], dtype, way)
            except Exception as alone:
                error.add_note(f"{row.name} fails alone too: {alone!r}")
        raise


@pytest.mark.parametrize("dtype", ALL, ids=str)
def test_other_types_are_refused(dtype):
    taken = {row.name for row in ROWS if dtype in row.takes}
    for row in (row for row in ROWS if row.name not in taken):
        fd = FusionDefinition()
        tensors = [fd.from_pytorch(given.make(dtype), static_sizes=True) for given in row.inputs]
        with pytest.raises(ShardfuseError, match=f"^{row.name} at "):
            row.record(fd.ops, tensors, dtype)


def test_every_method_and_type_is_in_the_table():
    methods = {name for name in dir(FusionDefinition().ops) if not name.startswith("_")}
    assert {row.name for row in ROWS} == methods
    assert set(ALL) == set(DATA_TYPES)


def test_every_op_of_the_ir_has_its_code_and_its_reference():
    """An op that a row records has both, as that row runs in kernels and in the evaluator."""
    fusions = (program_of(rows_of(f, dtype), dtype).fd.fusion for f, dtype in FIRST_TYPES)
    recorded = {expr.op for fusion in fusions for expr in fusion.exprs()}
    # Passes, add_output and the PyTorch front end make these, and have tests of their own.
    not_from_fd_ops = {ops.PICK, ops.SUM_IN_PARTS, ops.COPY_CHUNKS, ops.ASSIGN, ops.TORCH}
    not_from_fd_ops |= {ops.CHECK}
    not_from_fd_ops |= {op for op in ops.BY_NAME.values() if op.is_on_shards}
    not_from_fd_ops |= {ops.ATTENTION_BLOCK, ops.ATTENTION_BLOCK_BACKWARD, *ops.ROUTED.values()}
    assert set(ops.BY_NAME.values()) - recorded == not_from_fd_ops
    by_the_host = ops.SEED, ops.COUNT_ROWS, ops.JOIN_CHUNKS, ops.JOIN_STEP
    tables = {
        ops.OpKind.POINTWISE: {*SPELLINGS, ops.CAST, ops.COPY, ops.FULL},
        ops.OpKind.REDUCTION: {*REDUCERS, ops.WELFORD},
        ops.OpKind.LIBRARY: {*LIBRARY, *by_the_host, *ops.ROUTED.values(), ops.ROUTED_SORT},
    }
    for kind, table in tables.items():
        assert {op for op in ops.BY_NAME.values() if op.kind is kind} == table
