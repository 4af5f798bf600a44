"""Reads the JSON files of runs and sweeps."""

import os
import stat
from pathlib import Path
from typing import TypeVar

import msgspec

from rig.errors import UsageError

T = TypeVar("T")

MAX_RECORD_BYTES = 256 << 20
# For the files that grow with ranks or cells. The losses of 65,536 ranks take 3 GiB.
MAX_REPORT_BYTES = 16 << 30
_READ_AT_ONCE_BYTES = 16 << 20
_END_BYTES = 4096


class NewerFormat(UsageError):
    """A later release wrote the file, so this one must neither read nor replace it."""


class _Versioned(msgspec.Struct):
    format: int


def load(path: Path, kind: type[T], newest: int, what: str, limit: int = MAX_RECORD_BYTES) -> T:
    """Read a JSON file that carries a `format`, and refuse by name one that is newer than this release."""
    content = _read(path, what, limit)
    if not 1 <= (found := _decode(content, _Versioned, path, what).format) <= newest:
        refusal = NewerFormat if found > newest else UsageError
        raise refusal(f"{path} is {what} of format {found}; this release reads up to format {newest}.")
    return _decode(content, kind, path, what)


def holds(path: Path, kind: type) -> bool:
    """Whether a report's file has this shape, in whichever format."""
    try:
        _decode(_read(path, "a report", MAX_REPORT_BYTES), kind, path, "a report")
    except UsageError:
        return False
    return True


def _read(path: Path, what: str, limit: int) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # a pipe or a device may never end
            raise UsageError(f"{path} is not {what}: it is not a regular file.")
        if status.st_size > limit:
            most = f"{limit >> 30} GiB" if limit >> 30 else f"{limit >> 20} MiB"
            raise UsageError(f"{path} is not {what}: it has {status.st_size:,} bytes, and the limit is {most}.")
        with path.open("rb") as file:
            if status.st_size > _READ_AT_ONCE_BYTES:
                first = file.read(_END_BYTES).lstrip()
                file.seek(-_END_BYTES, os.SEEK_END)
                if not (first.startswith(b"{") and file.read().rstrip().endswith(b"}")):
                    raise UsageError(f"{path} is not {what}: its {status.st_size:,} bytes are not one JSON object.")
                file.seek(0)
            return file.read()
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    except MemoryError:
        raise _too_large(path) from None


def _decode(content: bytes, kind: type[T], path: Path, what: str) -> T:
    try:
        return msgspec.json.decode(content, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} is not {what}: {error}.") from None
    except RecursionError:
        raise UsageError(f"{path} is not {what}: it is nested deeper than Python's limit on recursion.") from None
    except MemoryError:
        raise _too_large(path) from None


def _too_large(path: Path) -> UsageError:
    return UsageError(f"{path} cannot be read: it does not fit into the memory that this process may use.")
