import json
from dataclasses import asdict, replace

import pytest

from shardfuse import Cluster
from shardfuse.errors import FormatError, OptionError
from shardfuse.launch.transport import Kind
from shardfuse.multidevice.cost import collective_seconds

H100 = Cluster.h100(128)
FIELDS = {"version": 1, **asdict(H100)}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_cluster_loads_as_editors_save_it(tmp_path, encoding):
    H100.save(path := tmp_path / "cluster.json")
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert Cluster.load(path) == H100


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no cluster in JSON"),
        ("[]", "no cluster of version 1"),
        (json.dumps(FIELDS | {"version": 2}), "no cluster of version 1"),
        (json.dumps(FIELDS | {"flop": 1}), "has an unknown field 'flop'"),
        ('{"version": 1}', "lacks 'attention_flops'"),
        (json.dumps(FIELDS | {"flops": "many"}), "flops is 'many'; give a number above 0"),
    ],
)
def test_a_bad_file_names_its_fault(tmp_path, text, message):
    (path := tmp_path / "cluster.json").write_text(text)
    with pytest.raises(FormatError, match=message):
        Cluster.load(path)


@pytest.mark.parametrize(
    "change", [{"devices": 0}, {"devices": 2.5}, {"flops": float("nan")}, {"is_gpu": 1}]
)
def test_a_bad_field_is_refused(change):
    with pytest.raises(OptionError, match=f"a cluster's {next(iter(change))} is"):
        replace(H100, **change)


@pytest.mark.parametrize(
    ("kind", "team", "published"),
    [
        (Kind.all_reduce, range(8), 467e9),
        (Kind.all_gather, range(8), 345e9),
        (Kind.all_reduce, range(0, 128, 8), 51e9),
        (Kind.all_reduce, range(128), 387e9),
    ],
)
def test_large_collectives_have_the_bus_bandwidth_of_nccl_tests(kind, team, published):
    moved = 8e9 * (1 - 1 / len(team)) * (1 + (kind is Kind.all_reduce))
    seconds = collective_seconds(H100, kind, tuple(team), 8e9)
    assert moved / seconds == pytest.approx(published, rel=0.05)
