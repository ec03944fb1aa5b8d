"""Each rule and option changes the groups, and what it merges is one kernel on both back ends."""

import math

import pytest
import torch

from benchmarks.programs import PROGRAMS, as_list, rms_scaled, softmax
from benchmarks.programs import define as define_program
from benchmarks.programs import layer_norm as normalized
from shardfuse import DataType, FusionDefinition, FusionExecutorCache
from shardfuse.errors import OptionError
from shardfuse.multidevice.execution.executor import Executor
from shardfuse.runtime.reference.evaluate import evaluate_reference
from shardfuse.segmenter import SegmentCandidateFinderOptions as Options
from shardfuse.segmenter.rules import RULE_NAMES
from tests.codegen.cuda.test_cuda import SMALL_GPU, check_compiles
from tests.emulator import Emulator

generator = torch.Generator().manual_seed(0)
X, Y = torch.randn(2, 6, 8, generator=generator)
ROW, COLUMN, SQUARE = X[0].clone(), X[:, 0].clone(), torch.randn(8, 8, generator=generator)
IDS, PLACES = torch.tensor([2, 0, 1, 2, 2, 0]), torch.randint(3, (6, 8), generator=generator)
INDPTR = torch.tensor([0, 2, 2, 3, 3, 5, 6])


def define(function, inputs, with_matmul=False):
    """A matmul on the side keeps one scheduler from taking the fusion whole."""
    with FusionDefinition() as fd:
        given = [fd.from_pytorch(x, static_sizes=True) for x in inputs]
        for output in as_list(function(fd.ops, *given)):
            fd.add_output(*output) if isinstance(output, list) else fd.add_output(output)
        if with_matmul:
            fd.add_output(fd.ops.matmul(given[0], fd.ops.permute(given[0], [1, 0])))
    return fd


def run(fd, inputs, **options):
    """Checks the values on both back ends, and returns the plan."""
    updates = {e.outputs[0]: e.inputs[1] for e in fd.fusion.exprs() if e.op.name == "assign"}
    results = dict(zip(fd.fusion.outputs(), evaluate_reference(fd.fusion, inputs), strict=True))
    after = dict(zip(fd.fusion.inputs(), inputs, strict=True))
    after |= {target: results[update] for update, target in updates.items()}
    emulator = Emulator(SMALL_GPU)
    for backend in ({}, {"choose_backend": emulator.backend}):
        executor = Executor(fd.fusion, segmenter_options=Options(**options), **backend)
        given = [x.clone() for x in inputs]
        torch.testing.assert_close(executor.run(given), [results[t] for t in fd.fusion.returned()])
        torch.testing.assert_close(given, list(after.values()))
    plan = executor.explain(inputs)
    assert len(emulator.launches) == len(plan.kernels)
    check_compiles(emulator, ["sm_90"])
    return plan


# The rule, a program, its inputs, and its kernels with the rule on. A scatter's first is its fill.
MERGES = [
    ("elementwise", lambda ops, x, y: ops.add(ops.mul(x, y), ops.sub(x, y)), [X, Y], 1),
    ("broadcast", lambda ops, x, row: ops.add(x, ops.exp(row)), [X, ROW], 1),
    ("reshape", lambda ops, x: ops.tanh(ops.reshape(ops.exp(x), [4, 12])), [X], 1),
    ("transpose", lambda ops, x: ops.tanh(ops.permute(ops.exp(x), [1, 0])), [X], 1),
    ("transpose", lambda ops, x: ops.tanh(ops.slice(ops.exp(x), [1, 2], [5, 6])), [X], 1),
    ("reduce_input", lambda ops, x: ops.sum(ops.mul(x, x), [1]), [X], 1),
    ("reduce_input", lambda ops, x: ops.any(ops.gt(x, 1), [1]), [X], 1),
    ("reduce_input", lambda ops, x: ops.all(ops.gt(x, -1), [0]), [X], 1),
    ("reduce_output", lambda ops, x: ops.tanh(ops.sum(x, [1])), [X], 1),
    ("stitch", softmax, [X], 1),
    ("gather", lambda ops, x, i: ops.tanh(ops.gather(x, i, 1)), [X, PLACES], 1),
    ("gather", lambda ops, x, i: ops.sum(ops.index_select(x, i, 0), [1]), [X, IDS], 1),
    ("gather", lambda ops, x, i: ops.scatter_add(x, i, ops.gather(x, i, 1), 0), [X, PLACES], 2),
    ("gather", lambda ops, x, i: ops.segment_sum(ops.index_select(x, i, 0), i, 3), [X, IDS], 2),
    ("gather", lambda o, x, p, i: o.csr_row_sum(p, o.csr_gather(p, i, x)), [X, INDPTR, IDS], 2),
    ("scatter", lambda ops, x, i: ops.scatter_add(x, ops.add(i, 1), ops.exp(x), 1), [X, PLACES], 2),
    ("scatter", lambda ops, x, i: ops.segment_sum(ops.exp(x), ops.add(i, 1), 4), [X, IDS], 2),
    ("scatter", lambda ops, x, i: ops.mul(x, ops.one_hot(ops.add(i, 1), 8)), [X, IDS], 1),
    ("assign", lambda ops, x, y: ([ops.add(x, ops.exp(y)), x],), [X, Y], 1),
    ("horizontal", lambda ops, x: (ops.exp(x), ops.tanh(x)), [X], 1),
    (
        "horizontal",
        lambda o, x: tuple(o.exp(o.slice(x, [n, 0], [n + 3, 8])) for n in (0, 3)),
        [X],
        1,
    ),
]


@pytest.mark.parametrize(("rule", "function", "inputs", "kernels"), MERGES)
def test_a_rule_merges(rule, function, inputs, kernels):
    fd = define(function, inputs)
    # With any rule off, the search runs even where one scheduler would take it all.
    assert len(run(fd, inputs, rules_off=["recompute"]).kernels) == kernels
    assert len(run(fd, inputs, rules_off=["recompute", rule]).kernels) > kernels


def test_every_rule_has_a_case():
    assert {rule for rule, *_ in MERGES} | {"recompute"} == set(RULE_NAMES)


def two_way_maxima(ops, x):
    return ops.max(x, [0]), ops.max(x, [1])


def test_a_cheap_chain_of_small_inputs_is_recomputed():
    def outer_sum(ops, row, column):
        return two_way_maxima(ops, ops.add(ops.broadcast(column, [False, True]), row))

    fd = define(outer_sum, inputs := [ROW, COLUMN])
    on, off = (run(fd, inputs, rules_off=rules).kernels for rules in ([], ["recompute"]))
    assert [k.ops for k in on] == [("add", "max")] * 2
    assert sorted(k.ops for k in off) == [("add", "max"), ("max",)]
    assert sum(k.bytes_moved for k in on) < X.nbytes < sum(k.bytes_moved for k in off)


def test_a_chain_that_reads_more_than_it_makes_is_stored():
    fd = define(lambda ops, x, y: two_way_maxima(ops, ops.add(x, y)), [X, Y])
    assert sorted(k.ops for k in run(fd, [X, Y]).kernels) == [("add", "max"), ("max",)]


def test_unary_ops_on_an_input_are_always_recomputed():
    fd = define(lambda ops, x: two_way_maxima(ops, ops.exp(ops.neg(x))), [X])
    kernels = run(fd, [X], rules_off=["recompute"]).kernels
    assert [kernel.ops for kernel in kernels] == [("neg", "exp", "max")] * 2
    assert fd.segment([X]).edges == ()


def test_a_reshape_that_is_only_an_output_stays_a_view():
    fd = define(lambda ops, x: (y := ops.exp(x), ops.reshape(y, [-1])), [X])
    whole, flat = fd.execute([X])
    assert (
        whole.data_ptr() == flat.data_ptr() and run(fd, [X]).kernels[0].bytes_moved == 2 * X.nbytes
    )


def chain(ops, x):
    return ops.exp(ops.tanh(ops.mul(x, x)))


def shortcut(ops, x, y):
    """The product is two levels above the addition that reads it."""
    return ops.add(ops.mul(y, y), ops.segment_set(ops.segment_set(x)))


@pytest.mark.parametrize(
    ("option", "function", "inputs", "others"),
    [
        ("run_herrmann_merge", chain, [X], {"run_final_merge": False}),
        ("run_final_merge", chain, [X], {"run_herrmann_merge": False}),
        ("run_final_merge", shortcut, [X, Y], {}),
        ("run_combine_reductions", lambda ops, x: (ops.sum(x, [1]), ops.max(x, [1])), [X], {}),
        (
            "run_combine_reductions",
            lambda ops, x: ops.sum(ops.sub(x, ops.max(x, [1], True)), [1]),
            [X],
            {"run_herrmann_merge": False, "run_final_merge": False},
        ),
    ],
)
def test_an_option_merges(option, function, inputs, others):
    fd = define(function, inputs, with_matmul=True)
    on, off = (
        run(fd, inputs, rules_off=["horizontal", "recompute"], **{option: state}, **others)
        for state in (True, False)
    )
    assert len(on.kernels) == 1
    assert [k.ops for k in off.kernels] != [k.ops for k in on.kernels]


def test_welford_is_translated_only_for_a_persistent_kernel():
    def standardize(ops, x):
        mean, squares, _ = (ops.broadcast(part, [False, True]) for part in ops.welford(x, [1]))
        return ops.mul(ops.sub(x, mean), ops.rsqrt(squares))

    def kept(function, **options):
        (kernel,) = run(define(function, [X]), [X], **options).kernels
        return "welford" in kernel.ops

    assert not kept(standardize)
    assert kept(standardize, run_translate_welford=False)
    assert kept(lambda ops, x: ops.welford(x, [1])[:2])


def test_the_limit_on_ops_for_a_group():
    fd = define(lambda ops, x, y: chain(ops, chain(ops, ops.add(x, y))), [X, Y])
    assert [len(run(fd, [X, Y], max_ops_per_group=n).kernels) for n in (7, 1)] == [1, 7]


def test_a_fusion_that_one_scheduler_takes_skips_the_search():
    fd = define(chain, [X])
    assert len(run(fd, [X], run_herrmann_merge=False, run_final_merge=False).kernels) == 1


def test_a_cast_up_and_the_cast_down_stay_together():
    def up_and_down(ops, x, y):
        wide = ops.cast(ops.matmul(x, y), DataType.Double)
        return ops.neg(ops.cast(wide, DataType.Float))

    fd = define(up_and_down, [X, SQUARE])
    plan = run(
        fd, [X, SQUARE], rules_off=["recompute"], run_herrmann_merge=False, run_final_merge=False
    )
    assert [kernel.ops for kernel in plan.kernels] == [("cast", "cast"), ("neg",)]


@pytest.mark.parametrize(
    ("second", "stored"), [(DataType.Half, DataType.Half), (DataType.BFloat16, DataType.Float)]
)
def test_an_edge_is_stored_in_the_half_type_that_all_its_readers_want(second, stored):
    def readers(ops, x, y):
        wide = ops.segment_set(ops.add(x, y))
        return ops.relu(ops.cast(wide, DataType.Half)), ops.max(ops.cast(wide, second), [0])

    fd = define(readers, [X, Y])
    before = fd.fusion.print_math()
    run(fd, [X, Y])
    assert {edge.value.dtype() for edge in fd.segment([X, Y]).edges} == {stored}
    assert fd.fusion.print_math() == before


def test_users_turn_rules_off(monkeypatch):
    fd = define(softmax, [X])
    assert (
        len(FusionExecutorCache(fd.fusion, Options(rules_off=["Stitch"])).explain([X]).kernels) == 3
    )
    torch.testing.assert_close(fd.execute([X], _disable_options=["stitch"])[0], X.softmax(1))
    assert len(fd.explain([X]).kernels) == 1
    monkeypatch.setenv("NVFUSER_DISABLE", "stitch")
    assert len(fd.explain([X]).kernels) == 3
    with pytest.raises(OptionError, match="Did you mean 'stitch'"):
        Options(rules_off=["stich"])


def test_the_log_says_why(monkeypatch, capsys):
    monkeypatch.setenv("NVFUSER_DUMP", "segmenter_logging")
    define(lambda o, x, y: two_way_maxima(o, o.add(x, y)), [X, Y], with_matmul=True).explain([X, Y])
    log = capsys.readouterr().out
    assert "{T2=add} + {T3=max} by reduce_input: merged" in log
    assert "by stitch: refused: T4 is not the size of the loops, [6, 8]" in log
    assert "refused: a library call stays alone" in log


def rotary(ops, x, cos, sin):
    first, second = ops.slice(x, [0, 0], [6, 4]), ops.slice(x, [0, 4], [6, 8])
    return ops.add(ops.mul(x, cos), ops.mul(ops.cat([ops.neg(second), first], -1), sin))


def residual_rms_norm(ops, x, y, weight):
    return (total := ops.add(x, y)), ops.mul(rms_scaled(ops, total)[0], weight)


def masked_softmax(ops, x, mask):
    return softmax(ops, ops.where(mask, ops.mul(x, 0.125), -math.inf))


def embed_and_normalize(ops, x, ids, table, weight):
    return normalized(ops, ops.add(ops.embedding_fwd(ids, table), x), weight, weight)


@pytest.mark.parametrize("with_matmul", [False, True])
@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (residual_rms_norm, [X, Y, ROW]),
        (masked_softmax, [X, ROW > -0.5]),
        (PROGRAMS["softmax_backward"].fused, [X, Y.softmax(1)]),
        (rotary, [X, Y, Y.flip(0)]),
        (embed_and_normalize, [X, IDS, SQUARE, ROW]),
        (lambda ops, x: (ops.exp(x), ops.neg(x), ops.gt(x, 0)), [X]),
        (lambda ops, x: (ops.sum(x, [1]), ops.max(x, [1])), [X]),
    ],
)
def test_one_kernel(function, inputs, with_matmul):
    plan = run(define(function, inputs, with_matmul), inputs)
    assert (len(plan.kernels), len(plan.library_calls)) == (1, with_matmul)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_layer_norm_backward_is_two_kernels(dtype):
    inputs = PROGRAMS["layer_norm_backward"].inputs(9, 16, dtype, "cpu")
    plan = run(define_program(PROGRAMS["layer_norm_backward"], inputs), inputs)
    assert (len(plan.kernels), len(plan.library_calls)) == (2, 0)


@pytest.mark.parametrize(
    "function",
    [
        lambda ops, x, y: ([y, x], [x, y]),
        lambda ops, x, y: ([ops.permute(x, [1, 0]), x],),
        lambda ops, x, y: ([ops.neg(x), x], ops.matmul(x, y), ops.reshape(x, [-1])),
        lambda ops, x, y: ([softmax(ops, x), x],),
        lambda ops, x, y: (
            [softmax(ops, y), x],
            ops.max(ops.exp(x), [0]),
            ops.sum(ops.exp(x), [1]),
        ),
        lambda ops, x, y: ([total := ops.add(x, y), x], total),
    ],
)
def test_an_update_in_place_waits_for_every_reader(function):
    run(define(function, inputs := [SQUARE, SQUARE.flip(0)]), inputs)
