import hashlib
import json
import math

import pytest
import torch

from benchmarks.programs import softmax
from shardfuse import DataType, DeviceMesh, FusionDefinition, FusionExecutorCache
from shardfuse.errors import FormatError, InputError
from shardfuse.ir.formats.serialization import to_json
from shardfuse.multidevice.execution.executor import Executor
from shardfuse.multidevice.execution.sharding import shard_for_rank
from shardfuse.multidevice.simulator import simulate
from shardfuse.segmenter import SegmentedFusion, files
from tests.launchers import SAVED, launch, succeeded
from tests.programs import random_program, shard


def attention_scores():
    with FusionDefinition() as fd:
        query, key, scale = (
            fd.define_tensor([-1, 4]),
            fd.define_tensor([-1, -1]),
            fd.define_scalar(),
        )
        scores = fd.ops.mul(fd.ops.matmul(query, fd.ops.permute(key, [1, 0])), scale)
        masked = fd.ops.where(fd.ops.lt(scores, 3), scores, -math.inf)
        fd.add_output(fd.ops.cast(softmax(fd.ops, masked), DataType.Double))
    return fd


def check_attention_scores(segmented, length):
    query, key = torch.rand(3, 4), torch.rand(length, 4)
    (result,) = FusionExecutorCache(segmented).execute([query, key, 0.5])
    torch.testing.assert_close(result.float(), (query @ key.t() * 0.5).softmax(1))


def row_parallel(mesh):
    with FusionDefinition() as fd:
        x, weight, bias = (
            fd.define_tensor([-1, -1]),
            fd.define_tensor([3, -1]),
            fd.define_tensor([3]),
        )
        fd.add_output(fd.ops.tanh(fd.ops.linear(fd.ops.relu(x), weight, bias)))
        shard(x, mesh, 1)
        shard(weight, mesh, 1)
    return fd


def segment_on_ranks(fd, shards, ranks=2):
    return simulate(ranks, lambda rank: Executor(fd.fusion, rank).segment(shards))[0]


ROW_PARALLEL_SHARDS = [torch.ones(2, 4), torch.ones(3, 4), torch.ones(3)]


@pytest.fixture
def saved(tmp_path):
    attention_scores().segment([torch.ones(2, 4), torch.ones(5, 4), 1.0]).save(tmp_path / "a.json")
    return tmp_path / "a.json"


@pytest.mark.parametrize("version", range(1, files.VERSION + 1))
def test_files_of_every_version_open_and_run(version):
    segmented = SegmentedFusion.load(SAVED / f"v{version}_attention_scores.json")
    assert [g.scheduler for g in segmented.groups] == ["no_op", "expr_eval", "normalization"]
    check_attention_scores(segmented, 7)

    segmented = SegmentedFusion.load(SAVED / f"v{version}_row_parallel.json")
    x, weight, bias = torch.randn(5, 6), torch.randn(3, 6), torch.randn(3)

    def run(communicator):
        shards = [whole.chunk(2, 1)[communicator.rank()] for whole in (x, weight)]
        return Executor(segmented, communicator).run([*shards, bias])[0]

    torch.testing.assert_close(simulate(2, run), [(x.relu() @ weight.t() + bias).tanh()] * 2)


LOADER = """
import sys
from tests.launchers import SAVED
from shardfuse.segmenter import SegmentedFusion, merging
from tests.segmenter.test_files import attention_scores, check_attention_scores

del merging.keep_casts_close, merging.merge_by_levels, merging.merge_along_edges
check_attention_scores(SegmentedFusion.load(sys.argv[1], attention_scores().fusion), 9)
print("ran")
"""


def test_another_process_runs_it_with_no_merge_pass(saved):
    assert succeeded(launch("python", 1, "-c", LOADER, saved)) == "ran\n"


@pytest.mark.parametrize("seed", range(30))
def test_a_random_program_survives_the_round_trip(tmp_path, seed):
    ranks = 1 + seed % 2
    program = random_program(seed, ranks)

    def run(communicator):
        pairs = zip(program.fd.fusion.inputs(), program.inputs, strict=True)
        shards = [shard_for_rank(x, tv, communicator.rank()) if tv.mesh else x for tv, x in pairs]
        executor, path = (
            Executor(program.fd.fusion, communicator),
            tmp_path / f"{communicator.rank()}",
        )
        (segmented := executor.segment(shards)).save(path)
        loaded = SegmentedFusion.load(path, program.fd.fusion)
        assert to_json(loaded.fusion) == to_json(segmented.fusion)
        assert [len(g.exprs) for g in loaded.groups] == [len(g.exprs) for g in segmented.groups]
        outputs = Executor(loaded, communicator).run(shards)
        torch.testing.assert_close(outputs, executor.run(shards), equal_nan=True)

    simulate(ranks, run)


def test_a_loaded_plan_still_checks_its_inputs(saved, tmp_path):
    with pytest.raises(InputError, match=r"T1.*must have the shape \[5, 4\]"):
        FusionExecutorCache(SegmentedFusion.load(saved)).execute(
            [torch.ones(2, 4), torch.ones(5, 3), 1.0]
        )
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.neg(fd.ops.slice(fd.define_tensor([-1]), [0], [5])))
    fd.segment([torch.ones(9)]).save(tmp_path / "sliced")
    with pytest.raises(InputError, match="plan was made for must be at least 5, but is 3"):
        FusionExecutorCache(SegmentedFusion.load(tmp_path / "sliced")).execute([torch.ones(3)])


def resealed(text, old, new):
    envelope = json.loads(text.replace(old, new))
    checksum = hashlib.sha256(json.dumps(envelope["content"], sort_keys=True).encode()).hexdigest()
    return json.dumps(envelope | {"sha256": checksum})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[: len(text) // 2], "cut short"),
        (lambda text: "", "not a saved fusion"),
        (lambda text: "[1, 2]", "not a saved fusion"),
        (lambda text: "\x80\x04pickle", "not a saved fusion"),
        (lambda text: '{"format": "onnx"}', "not a saved fusion"),
        (lambda text: text.replace('"version":2', '"version":99'), "version 99.*upgrade shardfuse"),
        (lambda text: text.replace('"exp"', '"log"'), "changed since it was saved"),
        (lambda text: resealed(text, '"exp"', '"system"'), "not a valid saved fusion"),
        (lambda text: resealed(text, '"T0"', '"print(1)"'), "not a name that shardfuse makes"),
        (lambda text: resealed(text, '"i0"', '"exit()"'), "not a name that shardfuse makes"),
    ],
)
def test_a_bad_file(saved, spoil, message):
    saved.write_text(spoil(saved.read_text()))
    with pytest.raises(FormatError, match=f"a.json.*{message}"):
        SegmentedFusion.load(saved)


def test_a_file_of_another_fusion(saved):
    with pytest.raises(FormatError, match="saved from another fusion"):
        SegmentedFusion.load(saved, row_parallel(DeviceMesh([0])).fusion)


def test_a_file_that_an_editor_has_saved_again(saved):
    pretty = json.dumps(json.loads(saved.read_text()), indent=2, sort_keys=True)
    saved.write_bytes(pretty.replace("\n", "\r\n").encode("utf-8-sig"))
    check_attention_scores(SegmentedFusion.load(saved), 2)


def test_drawing(tmp_path):
    mesh = DeviceMesh([0, 1], names=['t"p\\ <b>'])
    text = segment_on_ranks(row_parallel(mesh), ROW_PARALLEL_SHARDS).draw(tmp_path / "a.dot")
    assert (tmp_path / "a.dot").read_text() == text
    assert text.count("subgraph cluster_") == 3
    assert text.count("dashed") == 1 and 'label="1: communication"; style="dashed' in text
    assert 't\\"p\\\\ <b>' in text
