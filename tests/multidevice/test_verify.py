"""Each test breaks one pass on purpose, and sees the verifier after it object."""

import pytest
import torch

from shardfuse import DeviceMesh, FusionDefinition
from shardfuse.errors import VerificationError
from shardfuse.ir import ops
from shardfuse.ir.graph.layout import Layout, set_layout
from shardfuse.ir.transforms.rewrite import Site, copy_fusion, rewrite
from shardfuse.multidevice import global_plan
from shardfuse.multidevice.host import localize, projection
from shardfuse.multidevice.host.host_ir import Free, Post, Wait
from shardfuse.multidevice.propagation.propagate import propagate
from shardfuse.segmenter import search
from tests.programs import Program, shard, simulate_program

PAIR = DeviceMesh([0, 1])


def run():
    """A row-parallel product and a gather: two collectives, with kernels around them."""
    with FusionDefinition() as fd:
        x, weight = fd.define_tensor([4, 6]), fd.define_tensor([8, 6])
        fd.add_output(fd.ops.tanh(fd.ops.linear(hidden := fd.ops.exp(x), weight)))
        fd.add_output(whole := fd.ops.set(hidden))
        shard(x, PAIR, 1), shard(weight, PAIR, 1), shard(whole, PAIR)
    simulate_program(Program(fd, [torch.randn(4, 6), torch.randn(8, 6)]), 2)


def test_the_unbroken_passes_are_accepted():
    run()


def drops_an_expr(fusion):
    return rewrite(fusion, lambda site: site.expr.op is ops.EXP or site.keep())


def puts_a_reader_first(fusion):
    first, second, *rest = fusion.exprs()
    return rewrite(fusion, Site.keep, order=[second, first, *rest])


def names_two_tensors_alike(fusion):
    first, second = (broken := copy_fusion(fusion)).inputs()
    second.name = first.name
    return broken


def swaps_two_operands(fusion):
    return rewrite(fusion, lambda site: site.keep(site.inputs[::-1]))


def swaps_the_outputs(fusion):
    (broken := copy_fusion(fusion))._outputs.reverse()
    return broken


def reshards_an_input(fusion):
    set_layout((broken := propagate(fusion)).inputs()[0], Layout.replicated(PAIR, 2))
    return broken


@pytest.mark.parametrize(
    ("name", "broken", "complaint"),
    [
        ("number_groupings", drops_an_expr, "is read before it is defined"),
        ("number_groupings", puts_a_reader_first, "is read before it is defined"),
        ("number_groupings", names_two_tensors_alike, "two tensors are named"),
        ("number_groupings", swaps_two_operands, r"should have the shape \[8, 4\]"),
        ("number_groupings", swaps_the_outputs, "the inputs or the outputs have changed"),
        ("propagate_with_routing", copy_fusion, "has no mesh"),
        ("propagate_with_routing", reshards_an_input, "has lost the layout that it was given"),
        ("decompose", copy_fusion, "need data from other ranks"),
    ],
)
def test_a_broken_pass_is_named(name, broken, complaint, monkeypatch):
    def step(fusion, *_):
        return broken(fusion)

    step.__name__ = name
    monkeypatch.setattr(global_plan, name, step)
    with pytest.raises(VerificationError, match=f"(?s)after {name}: .*{complaint}"):
        run()


def test_a_cut_that_misses_a_resharding_is_caught_with_verification_off(monkeypatch):
    monkeypatch.delenv("NVFUSER_ENABLE")
    monkeypatch.setattr(search, "is_resharding", lambda expr: False)
    with pytest.raises(VerificationError, match="does not part compute from communication"):
        run()


def test_a_local_fusion_that_keeps_a_mesh_is_caught(monkeypatch):
    def with_mesh(self, *given, real=localize.Localizer.shard):
        (made := real(self, *given)).mesh = PAIR
        return made

    monkeypatch.setattr(localize.Localizer, "shard", with_mesh)
    with pytest.raises(VerificationError, match="still has a mesh"):
        run()


def test_a_local_fusion_that_keeps_partial_results_is_caught(monkeypatch):
    monkeypatch.setattr(localize, "replace", lambda attrs, **changes: attrs)
    with pytest.raises(VerificationError, match="has no meaning on one device"):
        run()


def without(kind):
    return lambda steps: [step for step in steps if not isinstance(step, kind)]


def posts_reversed(steps):
    posts = [step for step in steps if isinstance(step, Post)]
    return [posts.pop() if isinstance(step, Post) else step for step in steps]


def frees_first(steps):
    return sorted(steps, key=lambda step: not isinstance(step, Free))


def frees_what_it_sends(steps):
    after = ([Free(step.buffers)] if isinstance(step, Post) else [] for step in steps)
    return [x for step, more in zip(steps, after, strict=True) for x in (step, *more)]


def frees_the_results(steps):
    last = next(step for step in reversed(steps) if isinstance(step, Wait))
    return [*steps, Free(last.post.written)]


@pytest.mark.parametrize(
    ("broken", "complaint"),
    [
        (without(Wait), "in flight|is not there"),
        (without(Post), "has no collective in flight"),
        (posts_reversed, "left the global order"),
        (frees_first, "uses a buffer that is not there"),
        (frees_what_it_sends, "changes a buffer in flight"),
        (frees_the_results, "the outputs .* are not there"),
    ],
)
def test_a_broken_host_program_is_caught(broken, complaint, monkeypatch):
    real = projection.with_frees
    monkeypatch.setattr(projection, "with_frees", lambda *given: tuple(broken(real(*given))))
    with pytest.raises(VerificationError, match=complaint):
        run()
