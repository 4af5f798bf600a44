"""The binary records in which a journal continues after its first steps. docs/formats.md describes them."""

import os
import struct
import weakref
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import repeat
from pathlib import Path
from weakref import WeakValueDictionary

import msgspec
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from rig.store import lines, templates
from rig.store.events import Event
from rig.store.folder import RankFolder
from rig.store.templates import Template, Templated, Words

Rare = list[tuple[int, Event]]  # a step's events that are not in its template, each with its place among all

_ROW, _TEMPLATE, _RARE, _END = range(1, 5)
_FRAME = struct.Struct("<QQ")  # the kind, and the length
_ROW_START = struct.Struct("<QQq")  # the kind, the serial number, and the step
_AROUND_ROW = 4  # words: those three, and the checksum
_LEAST_READ = 1 << 12
_RARE_EVENTS = msgspec.msgpack.Decoder(list[tuple[int, lines.ANY_EVENT]])  # type: ignore[valid-type]


class Damaged(Exception):
    pass


def seed(run_id: str, rank: int) -> int:
    """Of the checksums, so that no record counts for another run or rank."""
    return xxh3_64_intdigest(f"{run_id} {rank}".encode(errors="replace"))


class Encoder:
    """Makes the records of one file."""

    def __init__(self, seed: int) -> None:
        self._seed, self._template = seed, b""

    def step(self, serial: int, events: Sequence[Event]) -> bytes:
        """The events are changed."""
        step, records = events[0].step, []
        rare = [(place, each) for place, each in enumerate(events) if not isinstance(each, Templated)]
        template, row = templates.split([each for each in events if isinstance(each, Templated)])
        if template != self._template:
            self._template = template
            records.append(self._frame(_TEMPLATE, _compressed(template)))
        if rare:
            records.append(self._frame(_RARE, zlib.compress(msgspec.msgpack.encode(rare), 1)))
        return b"".join([*records, self.row(serial, step, row)])

    def row(self, serial: int, step: int, values: bytes) -> bytes:
        """A step with the last one's template."""
        return self._sealed(_ROW_START.pack(_ROW, serial, step) + values)

    def end(self) -> bytes:
        return self._frame(_END, b"")

    def _frame(self, kind: int, content: bytes) -> bytes:
        return self._sealed(_FRAME.pack(kind, len(content)) + content + bytes(-len(content) % 8))

    def _sealed(self, record: bytes) -> bytes:
        return record + xxh3_64_intdigest(record, self._seed).to_bytes(8, "little")


_compressed = lru_cache(maxsize=16)(zlib.compress)


def _expanded(content: bytes) -> bytes:
    return zlib.decompressobj().decompress(content, lines.MAX_LINE_BYTES)


_IN_USE = WeakValueDictionary[bytes, Template]()


@lru_cache(maxsize=16)
def _template(compressed: bytes) -> Template:
    """Ranks with the same template share one object. Some jobs have a new template at every step."""
    return _IN_USE.get(compressed) or _IN_USE.setdefault(compressed, Template(_expanded(compressed)))


class Position(msgspec.Struct, frozen=True):
    """Before a row, and before the frames that belong to it."""

    segment: int = 0
    offset: int = 0
    serial: int = 0
    template: bytes = b""  # the one in force, compressed


class Span(msgspec.Struct, frozen=True):
    """Rows that follow each other in a file."""

    start: Position
    end: Position
    rows: int
    width: int  # of a row's record, in bytes

    @property
    def follows_gap(self) -> bool:
        return self.end.serial - self.rows > self.start.serial

    def before(self, row: int) -> Position:
        later, end = self.rows - row, self.end
        return (
            Position(end.segment, end.offset - later * self.width, end.serial - later, end.template)
            if row
            else self.start
        )


@dataclass(frozen=True)
class Run:
    """A span's contents. Only its first row can have rare events."""

    span: Span
    template: Template
    steps: list[int]
    rows: Words
    rare: Rare

    def first_events(self) -> list[Event]:
        try:
            events = self.template.events(self.rows[0], self.steps[0])
        except (*lines.UNREADABLE, StopIteration, OverflowError):
            raise Damaged(f"step {self.steps[0]} of its journal is damaged") from None
        for place, event in self.rare:
            events.insert(place, event)
        return events


class _File:
    """It has the size at which it was opened."""

    def __init__(self, path: Path) -> None:
        self.path, self._descriptor = path, os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self.close = weakref.finalize(self, os.close, self._descriptor)
        self.size = os.fstat(self._descriptor).st_size
        self._buffer, self._from = memoryview(b""), 0

    def has(self, offset: int, length: int) -> bool:
        return self._from <= offset <= offset + length <= self._from + len(self._buffer)

    def read(self, offset: int, length: int, ahead: int = 0) -> memoryview:
        """It is shorter at the file's end."""
        if not self.has(offset, length) and offset + length <= self.size and self.close.alive:
            wanted = min(max(length, ahead, _LEAST_READ), self.size - offset)
            self._buffer, self._from = memoryview(os.pread(self._descriptor, wanted, offset)), offset
        return self._buffer[offset - self._from :][: length * self.has(offset, length)]


class Segments:
    """A file is open only during a call, since a job can have more ranks than a process has descriptors."""

    def __init__(self, folder: RankFolder, seed: int) -> None:
        self._folder, self._seed = folder, seed
        self.look_again(0)

    def look_again(self, most_bytes: int) -> None:
        """Until the next call, the end of a segment is read only once, if it has at most so many bytes."""
        self._most_bytes = most_bytes
        self._last: _File | None = None

    def runs(self, start: Position, most: int) -> Iterator[Run]:
        """Up to `most` rows. Segments that have been deleted are passed over."""
        segment = start.segment
        while most > 0:
            first = start if segment == start.segment else Position(segment, 0, start.serial)
            try:
                file = self._open(first)
            except FileNotFoundError:
                if (later := min((each for each in self._folder.segments() if each >= segment), default=None)) is None:
                    return
                if later == segment:  # it was made a moment ago, or NFS still remembers that it was not there
                    raise
                segment = later
                continue
            with closing(file):
                reader = _Reader(file, self._seed, first)
                while most > 0 and (run := reader.run(most)):
                    most, start = most - run.span.rows, run.span.end
                    yield run
            if not reader.ended:
                return
            segment += 1

    def tail(self) -> Run | None:
        """The step that was open when the file was last written."""
        with suppress(FileNotFoundError), closing(_File(self._folder.tail)) as file:
            return _Reader(file, self._seed, Position()).run(1)
        return None

    def _open(self, start: Position) -> _File:
        path, file = self._folder.segment(start.segment), self._last
        if file is not None and file.path == path and file.has(start.offset, file.size - start.offset):
            return file
        file = _File(path)
        if 0 <= (rest := file.size - start.offset) <= self._most_bytes and self._most_bytes:
            file.read(start.offset, rest)
            self._last = file
        return file


class _Reader:
    def __init__(self, file: _File, seed: int, start: Position) -> None:
        self._file, self._seed, self._start, self._size = file, seed, start, file.size
        self.ended = False

    def run(self, most: int) -> Run | None:
        try:
            return self._run(most)
        except (*lines.UNREADABLE, zlib.error):
            raise self._damaged("damaged") from None

    def _run(self, most: int) -> Run | None:
        start, rare = self._start, Rare()
        offset, compressed = start.offset, start.template
        if offset == self._size:
            return None
        ahead = most * self._width(compressed) if compressed else 0
        while True:
            kind, length = _FRAME.unpack_from(self._read(offset, _FRAME.size, ahead))
            if kind == _ROW:
                return self._rows(offset, compressed, rare, most)
            record = self._read(offset, _FRAME.size + length + -length % 8 + 8)
            if xxh3_64_intdigest(record[:-8], self._seed) != int.from_bytes(record[-8:], "little"):
                raise self._damaged("damaged")
            content, offset = bytes(record[_FRAME.size :][:length]), offset + len(record)
            if kind == _TEMPLATE:
                compressed = content
            elif kind == _RARE:
                rare = _RARE_EVENTS.decode(_expanded(content))
            elif kind == _END:
                self.ended = True
                return None
            else:
                raise self._damaged("damaged")

    def _rows(self, offset: int, compressed: bytes, rare: Rare, most: int) -> Run:
        width = self._width(compressed)
        content = self._read(offset, max(1, min(most, (self._size - offset) // width)) * width)
        records = np.frombuffer(content, "<u8").reshape(-1, width // 8)
        serial, rows = int(records[0, 1]), count_until(records[:, 0] != _ROW)
        checksums = np.fromiter(map(xxh3_64_intdigest, records[:rows, :-1], repeat(self._seed)), np.uint64, rows)
        misplaced = records[:rows, 1] - records[0, 1] != np.arange(rows, dtype=np.uint64)
        good = count_until(misplaced | (checksums != records[:rows, -1]))
        if not good or serial < self._start.serial:
            raise self._damaged("damaged")
        start, self._start = (
            self._start,
            Position(self._start.segment, offset + good * width, serial + good, compressed),
        )
        span, steps = Span(start, self._start, good, width), records[:good, 2].tolist()
        return Run(span, _template(compressed), steps, records[:good, _AROUND_ROW - 1 : -1], rare)

    def _width(self, compressed: bytes) -> int:
        return 8 * (_template(compressed).words + _AROUND_ROW)

    def _read(self, offset: int, length: int, ahead: int = 0) -> memoryview:
        if len(content := self._file.read(offset, length, ahead)) < length:
            raise self._damaged("cut short")
        return content

    def _damaged(self, state: str) -> Damaged:
        return Damaged(f"the record at byte {self._start.offset} of {self._file.path.name} is {state}")


def count_until(flags: NDArray[np.bool_]) -> int:
    """The number of flags before the first that is set."""
    return at if len(flags) and flags[at := int(flags.argmax())] else len(flags)
