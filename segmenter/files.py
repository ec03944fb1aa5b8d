"""The envelope of a saved fusion: JSON, with a format name, a version and a checksum."""

import json
import os
from pathlib import Path

from shardfuse.errors import FormatError
from shardfuse.files import write_whole
from shardfuse.ir.formats.serialization import Json, checksum
from shardfuse.limits import MAX_FILE_BYTES, check_limit

FORMAT = "shardfuse.segmented_fusion"
# A change of format raises this, migrates older files in `read_file`, and adds one to tests/saved.
VERSION = 2  # it adds loops, so a file of version 1 needs no migration


def write_file(path: Path, content: Json) -> None:
    envelope = {
        "format": FORMAT,
        "version": VERSION,
        "sha256": checksum(content),
        "content": content,
    }
    text = json.dumps(envelope, separators=(",", ":")) + "\n"
    _check_size(path, len(text))
    write_whole(path, text)


def read_file(path: Path) -> Json:
    with path.open("rb") as file:
        _check_size(path, os.fstat(file.fileno()).st_size)
        raw = file.read(MAX_FILE_BYTES)  # a device or a pipe has no size
    try:
        envelope = json.loads(raw)
    except (ValueError, RecursionError):
        envelope = None
        if FORMAT.encode() in raw[:100]:
            raise FormatError(f"{path} is cut short or damaged; copy or save it again") from None
    if not isinstance(envelope, dict) or envelope.get("format") != FORMAT:
        raise FormatError(f"{path} is not a saved fusion; load a file from SegmentedFusion.save")
    if (version := envelope.get("version")) not in range(1, VERSION + 1):
        raise FormatError(
            f"{path} has format version {version!r}, and this release reads up to {VERSION}; "
            "upgrade shardfuse"
        )
    if envelope.get("sha256") != checksum(envelope.get("content")):
        raise FormatError(f"{path} has changed since it was saved; copy or save it again")
    return envelope["content"]


def _check_size(path: Path, size: int) -> None:
    check_limit(str(path), size, MAX_FILE_BYTES, "bytes", "save a large fusion in several parts")
