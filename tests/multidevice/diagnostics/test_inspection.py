"""Pictures, reports, traces and the progress line."""

import contextlib
import json
import re
import time
from html.parser import HTMLParser

import pytest
import torch

import shardfuse as sf
from shardfuse import DeviceMesh, FusionDefinition, ParallelType
from shardfuse.errors import ShardingError
from shardfuse.multidevice import Communicator
from shardfuse.multidevice.diagnostics.picture import show_sharding
from shardfuse.multidevice.diagnostics.trace import trace
from shardfuse.multidevice.execution.executor import Executor
from shardfuse.multidevice.simulator import simulate
from shardfuse.progress import _LINE, current_work, progress
from tests.programs import shard

MARKUP = '<script>"*/&amp;\\'


def tensor(shape, mesh, *axes):
    with FusionDefinition() as fd:
        x = fd.define_tensor(shape)
        shard(x, mesh, *axes)
    return x


def test_picture_of_uneven_and_replicated_shards():
    x = tensor([-1, 6], DeviceMesh([[0, 1], [2, 3], [4, 5]], names=["dp", "tp"]))
    x.outer_split(0, 3).axis(0).parallelize(ParallelType.mesh_y)
    assert str(show_sharding(x, [3, 6])).count("│ 2,3 │") == 1
    x.outer_split(2, 2).axis(2).parallelize(ParallelType.mesh_x)
    assert str(show_sharding(x, [4, 6])).splitlines() == [
        "Ranks that hold [4, 6], sharded as [dp, tp] over {'dp': 3, 'tp': 2}",
        "      0:3   3:6",
        "    ┌─────┬─────┐",
        "0:2 │  0  │  1  │",
        "    ├─────┼─────┤",
        "2:4 │  2  │  3  │",
        "    └─────┴─────┘",
        "With nothing: 4,5",
    ]
    for shape in (None, [4, 7], [4]):
        with pytest.raises(ShardingError, match="pass a shape that fits"):
            show_sharding(x, shape)


@pytest.mark.parametrize(
    ("shape", "axes", "expected"),
    [
        ([], [], "│ 0-1023 │"),
        ([0, 2048], [1], "With nothing: 0-1023"),
        ([2, 2048, 5], [1], "0:2, *, 0:5 │  0  │  1  │"),
        ([2048, 5], [0], "first corner of 1024 x 1 parts"),
    ],
)
def test_pictures_stay_small(shape, axes, expected):
    text = str(show_sharding(tensor(shape, DeviceMesh(range(1024)), *axes)))
    assert expected in text and len(text) < 1000


def test_picture_of_a_sharded_tensor():
    def draw(_):
        thirds = sf.P(sf.Split("tp", parts=3))
        return str(show_sharding(sf.shard(torch.ones(12), DeviceMesh([1, 0], ["tp"]), thirds)))

    assert re.findall(r"│ +(\d)", simulate(2, draw)[0]) == list("101010")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def row_sums(file="model.py", axis="tp"):
    source = "fd.add_output(fd.ops.neg(fd.ops.sum(fd.ops.matmul(fd.ops.exp(x), w), [0])))"
    with FusionDefinition() as fd:
        x, w = fd.define_tensor([4, 3]), fd.define_tensor([3, 3])
        exec(compile(source, file, "exec"), {"fd": fd, "x": x, "w": w})
        shard(x, DeviceMesh([0, 1], names=[axis]), 0)
    return fd, [torch.ones(2, 3), torch.ones(3, 3)]


def test_the_report_is_whole_and_users_text_stays_text(tmp_path):
    fd, inputs = row_sums(MARKUP, MARKUP)
    plan = simulate(2, lambda _: Executor(fd.fusion).explain(inputs))[0]
    page = Page(html := plan.html(tmp_path / "plan.html"))
    assert (tmp_path / "plan.html").read_text() == html
    tags = [tag for tag, _ in page.tags]
    assert (tags.count("circle"), tags.count("path")) == (len(plan.steps), len(plan.steps) - 1)
    sources = [text for kernel in plan.kernels for text in (kernel.cuda_source, kernel.cpu_source)]
    for text in (plan.collectives[0].cause, "12 B", "Outer split: iS0{4} by factor 2", *sources):
        assert text in page.text
    links = {given.get("href") or given.get("src") for _, given in page.tags} - {None}
    assert links <= {f"#{given.get('id')}" for _, given in page.tags}
    picture = Page(show_sharding(fd.fusion.inputs()[0])._repr_html_())
    for shown in (page, picture):
        assert MARKUP in shown.text and "script" not in dict(shown.tags)
    assert not any("<script>" in source for source in sources)


def test_a_trace_merges_all_ranks(tmp_path):
    fd, inputs = row_sums()

    def program(communicator):
        assert Communicator.instance() is communicator
        executor = Executor(fd.fusion)
        with trace(tmp_path / "trace.json"):
            executor.run(inputs)
            executor.run(inputs)
        executor.run(inputs)

    simulate(2, program)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    for rank in range(2):
        own = [event for event in events if event["pid"] == rank]
        names = [event["name"] for event in own]
        counts = [names.count(name) for name in ("plan and compile", "exp", "matmul", "all_reduce")]
        assert counts == [1, 2, 2, 2] and own[0]["args"] == {"name": f"rank {rank}"}
        call, step = (next(e for e in own if e["name"] == n) for n in ("fusion", "all_reduce"))
        slack = 2  # microseconds since 1970 are rounded in a float
        assert call["ts"] - slack <= step["ts"] <= call["ts"] + call["dur"] - step["dur"] + slack
        assert step["args"]["input_bytes"] == 12 and "model.py:1" in step["args"]["source"]


def test_named_ranges_in_torchs_profiler():
    with FusionDefinition() as fd:
        x = fd.define_tensor([3, 3])
        fd.add_output(fd.ops.exp(fd.ops.matmul(x, x)))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fd.execute([torch.ones(3, 3)])
    ours = [event.name for event in profile.events() if event.name.startswith("shardfuse::")]
    assert ours[0].startswith(f"shardfuse::fusion at {__file__}")
    assert ours[1:] == ["shardfuse::matmul", "shardfuse::pointwise(exp)"]


@pytest.mark.parametrize(("rank", "is_shown"), [("0", True), ("1", False)])
def test_the_progress_line_erases_itself(monkeypatch, capfd, rank, is_shown):
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setattr("os.isatty", lambda descriptor: True)
    monkeypatch.setattr("shardfuse.progress.DELAY", 0)
    deadline = time.monotonic() + (30 if is_shown else 0.2)
    with contextlib.ExitStack() as outer:
        with contextlib.ExitStack() as inner:
            with _LINE._lock:  # or the line could appear between the two
                outer.enter_context(progress("capturing"))
                show = inner.enter_context(progress("compiling"))
            while not _LINE._is_shown and time.monotonic() < deadline:
                time.sleep(0.05)
            show("kernel 2")
        assert current_work() == "capturing"
    texts = ["shardfuse: compiling...", "shardfuse: kernel 2...", "shardfuse: capturing...", ""]
    assert capfd.readouterr().err == "".join(f"\r\x1b[K{t}\r" for t in texts) * is_shown
    assert current_work() is None
