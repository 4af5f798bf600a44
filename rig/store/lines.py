"""Reads a journal's lines of JSON, a block at a time."""

import io
from functools import reduce
from operator import or_
from pathlib import Path
from typing import BinaryIO

import msgspec

from rig.store import events, measurements
from rig.store.events import Event

ANY_EVENT = reduce(
    or_,
    {
        kind
        for module in (events, measurements)
        for kind in vars(module).values()
        if isinstance(kind, type) and issubclass(kind, Event) and kind is not Event
    },
)
DECODER = msgspec.json.Decoder(ANY_EVENT)
UNREADABLE = (ValueError, RecursionError, msgspec.DecodeError)
CONTINUED = b',"kind":"continued"}\n'  # the end of the last line, if the later steps are in segments
MAX_LINE_BYTES = 512 << 20  # a line that lists a model's tensors takes a few hundred bytes for each
_BLOCK_BYTES = 1 << 16


class LineTooLong(Exception):
    pass


def continued(number: int) -> bytes:
    """That line. It has its own number, so that a lost line can be detected."""
    return b'{"line":%d' % number + CONTINUED


def block(path: Path, position: int) -> list[bytes]:
    """The file is open only meanwhile, since a job can have more ranks than a process has descriptors."""
    with path.open("rb") as file:
        file.seek(position)
        lines = io.BytesIO(file.read(_BLOCK_BYTES)).readlines()
        if lines and not lines[-1].endswith(b"\n"):
            if len(lines) > 1:
                return lines[:-1]
            length = _line_length(file, len(lines[0]))
            file.seek(position)
            return [file.read(length)]
        return lines


def _line_length(file: BinaryIO, length: int) -> int:
    """Of the line of which `length` bytes have been read. It is measured before any memory is spent on it."""
    while length <= MAX_LINE_BYTES and (part := file.read(_BLOCK_BYTES)):
        end = part.find(b"\n") + 1
        length += end or len(part)
        if end:
            break
    if length > MAX_LINE_BYTES:
        raise LineTooLong
    return length
