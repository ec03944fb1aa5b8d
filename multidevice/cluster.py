"""The machines that a job runs on, as far as the cost model needs to know them."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from os import PathLike
from pathlib import Path
from typing import Any

from shardfuse.errors import FormatError, OptionError
from shardfuse.files import write_whole
from shardfuse.limits import check_mesh_size

_FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """Rates are a second and a device, while all devices are busy. Ranks fill the hosts in order.

    A bandwidth is nccl-tests' bus bandwidth, in bytes. A latency is for each doubling of a team.
    """

    devices: int
    devices_per_host: int
    memory_bytes: int
    is_gpu: bool
    flops: float  # of a large product in float32
    half_flops: float
    attention_flops: float
    half_attention_flops: float
    memory_rate: float  # the bytes that a kernel reads and writes
    launch_seconds: float  # what the host spends on one step of a program
    host_latency: float
    host_bandwidth: float
    host_all_reduce_bandwidth: float
    network_latency: float
    network_bandwidth: float  # that one device adds to its host's

    def __post_init__(self) -> None:
        for field in fields(self):
            value, is_count = getattr(self, field.name), field.name.startswith("devices")
            is_right = isinstance(value, int if is_count else int | float) and 0 < value < math.inf
            if field.name == "is_gpu":
                is_right, wanted = isinstance(value, bool), "true or false"
            else:
                is_right &= not isinstance(value, bool)
                wanted = "a whole number above 0" if is_count else "a number above 0"
            if not is_right:
                raise OptionError(f"a cluster's {field.name} is {value!r}; give {wanted}")
        check_mesh_size(self.devices)

    @staticmethod
    def h100(devices: int = 8) -> Cluster:
        """Hosts of eight, with NVLink, and 400 Gbit/s for each GPU. These are published rates."""
        return Cluster(
            devices=devices, devices_per_host=8, memory_bytes=80 * 10**9, is_gpu=True,
            flops=50e12, half_flops=700e12, attention_flops=25e12, half_attention_flops=350e12,
            memory_rate=3e12, launch_seconds=1e-5,
            host_latency=1e-5, host_bandwidth=345e9, host_all_reduce_bandwidth=467e9,
            network_latency=6e-5, network_bandwidth=50e9,
        )  # fmt: skip

    @staticmethod
    def load(path: str | PathLike[str]) -> Cluster:
        """Reads what `shardfuse calibrate` has written."""
        remedy = "write one with `shardfuse calibrate`"
        try:
            data: Any = json.loads(Path(path).read_bytes())
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{path} is no cluster in JSON ({error}); {remedy}") from None
        if not isinstance(data, dict) or data.pop("version", None) != _FORMAT_VERSION:
            raise FormatError(f"{path} is no cluster of version {_FORMAT_VERSION}; {remedy}")
        names = [field.name for field in fields(Cluster)]
        if odd := sorted(data.keys() ^ names):
            raise FormatError(
                f"{path} {'has an unknown field' if odd[0] in data else 'lacks'} {odd[0]!r}; "
                f"give {', '.join(names)}"
            )
        try:
            return Cluster(**data)
        except OptionError as error:
            raise FormatError(f"{path}: {error}") from None

    def save(self, path: str | PathLike[str]) -> None:
        write_whole(path, json.dumps({"version": _FORMAT_VERSION, **asdict(self)}, indent=2) + "\n")

    def hosts_of(self, team: Sequence[int]) -> Counter[int]:
        """How many of the ranks each host has."""
        return Counter(rank // self.devices_per_host for rank in team)


def nominal_cluster(
    is_gpu: bool, devices: int = 1, is_one_host: bool = True, link_gbits: float | None = None
) -> Cluster:
    """The one that a job's plans are chosen for. Every rank must have it, so nothing is timed.

    With `link_gbits`, all ranks are that far apart.
    """
    cluster = Cluster.h100(devices) if is_gpu else replace(_CPUS, devices=devices)
    if link_gbits is not None:
        return replace(cluster, devices_per_host=1, network_bandwidth=link_gbits / 8e-9)
    return replace(cluster, devices_per_host=devices) if is_one_host else cluster


_CPUS = Cluster(
    devices=1, devices_per_host=1, memory_bytes=8 << 30, is_gpu=False,
    flops=1.5e11, half_flops=1.5e11, attention_flops=1e11, half_attention_flops=1e11,
    memory_rate=1.5e10, launch_seconds=3e-5,
    host_latency=1.4e-4, host_bandwidth=5e9, host_all_reduce_bandwidth=5e9,
    network_latency=1.4e-4, network_bandwidth=1.25e9,
)  # fmt: skip
