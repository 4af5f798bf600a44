"""`report.json`."""

from pathlib import Path
from typing import TypeVar

import msgspec

from rig.errors import UsageError
from rig.report.model import FORMAT, Report

T = TypeVar("T")


class NewerFormat(UsageError):
    """A later release wrote the file, so this one must neither read nor replace it."""


class _Versioned(msgspec.Struct):
    format: int


def load(path: Path, kind: type[T], newest: int, what: str) -> T:
    """Read a JSON file that carries a `format`, and refuse by name one that is newer than this release."""
    try:
        content = path.read_bytes()
        if not 1 <= (found := msgspec.json.decode(content, type=_Versioned).format) <= newest:
            refusal = NewerFormat if found > newest else UsageError
            raise refusal(f"{path} is {what} of format {found}; this release reads up to format {newest}.")
        return msgspec.json.decode(content, type=kind)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not {what}: {error}.") from None


def load_report(path: Path) -> Report:
    return load(path, Report, FORMAT, "a report")
