"""The largest things that shardfuse takes. Past these it would fail slowly, and unclearly."""

from shardfuse.errors import LimitError

MAX_OPS = 100_000
MAX_TENSOR_RANK = 16
MAX_MESH_SIZE = 65_536
MAX_CHUNKS = 256
MAX_FILE_BYTES = 128 << 20


def check_limit(subject: str, count: int, limit: int, unit: str, remedy: str) -> None:
    if count > limit:
        raise LimitError(f"{subject} has {count:,} {unit}, and the limit is {limit:,}; {remedy}")


def check_mesh_size(count: int) -> None:
    check_limit("a mesh", count, MAX_MESH_SIZE, "ranks", "use a smaller one")
