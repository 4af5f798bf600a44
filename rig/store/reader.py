"""Reads journals as streams, a step at a time, so that memory does not grow with a run's length."""

import io
import os
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec

from rig.store import events, measurements
from rig.store.events import FORMAT, Event, Finished, Header, Rejoined

E = TypeVar("E", bound=Event)

_KINDS = {
    kind
    for module in (events, measurements)
    for kind in vars(module).values()
    if isinstance(kind, type) and issubclass(kind, Event) and kind is not Event
}
MAX_LINE_BYTES = 512 << 20  # a line that lists a model's tensors takes a few hundred bytes for each
_DECODER = msgspec.json.Decoder(reduce(or_, _KINDS))
_UNREADABLE = (ValueError, RecursionError, msgspec.DecodeError)
_FINISHED = b'{"kind":"finished"'
_BLOCK_BYTES = 1 << 16
_FOLLOW_SECONDS = 0.1
_STEP = re.compile(rb'\n\{"kind":"\w+","step":(\d+)')


class _Versioned(msgspec.Struct):
    format: int


class _LineTooLong(Exception):
    pass


class Journal:
    """One rank's events, up to the first that cannot be trusted. `problem` then says why.

    With `until`, it is followed as it grows, to the rank's end or until that is set.
    """

    def __init__(self, path: Path, run_id: str, rank: int, until: threading.Event | None = None) -> None:
        self.path, self.run_id, self.rank, self._until = path, run_id, rank, until
        self.problem: str | None = None
        self.algorithm: str | None = None

    def __iter__(self) -> Iterator[Event]:
        try:
            lines = _lines(self.path) if self._until is None else _growing_lines(self.path, self._until)
            self.problem = self._read_header(next(lines, b""))
            if self.problem is None:
                yield from self._read_events(lines)
        except OSError as error:
            self.problem = f"its journal cannot be read: {error.strerror}"
        except _LineTooLong:
            self.problem = f"a line of {self.path} is longer than {MAX_LINE_BYTES >> 20} MiB, which is the limit"
        except MemoryError:
            self.problem = f"a line of {self.path} does not fit into the memory that this process may use"

    def _read_header(self, line: bytes) -> str | None:
        try:
            if (found := msgspec.json.decode(line, type=_Versioned).format) != FORMAT:
                return f"its journal has format {found}, and this release reads format {FORMAT}"
            header = msgspec.json.decode(line, type=Header)
        except _UNREADABLE:
            return "its journal has no header"
        if (header.run_id, header.rank) != (self.run_id, self.rank):
            return f"its journal is that of rank {header.rank} of run {header.run_id}"
        self.algorithm = header.fingerprint
        return None

    def _read_events(self, lines: Iterator[bytes]) -> Iterator[Event]:
        step = 0
        for number, line in enumerate(lines, start=2):
            try:
                event: Event = _DECODER.decode(line)
            except _UNREADABLE as error:
                state = "damaged" if line.endswith(b"\n") else "cut short"
                state += ": it is nested too deeply" if isinstance(error, RecursionError) else ""
                self.problem = f"line {number} of its journal is {state}"
                return
            if event.step < step:
                self.problem = f"line {number} of its journal goes back to step {event.step}"
                return
            if isinstance(event, Finished) and event.line not in (None, number):
                self.problem = f"its journal ends at line {number}, and {event.line} were written"
                return
            step = event.step
            yield event


def _lines(path: Path) -> Iterator[bytes]:
    """The file is open only for a block at a time, since a job can have more ranks than a process has descriptors."""
    position = 0
    while block := _block(path, position):
        position += sum(map(len, block))
        yield from block


def _growing_lines(path: Path, until: threading.Event) -> Iterator[bytes]:
    position = 0
    while True:
        block = [line for line in (_block(path, position) if path.exists() else ()) if line.endswith(b"\n")]
        position += sum(map(len, block))
        yield from block
        if (block and block[-1].startswith(_FINISHED)) or (not block and until.wait(_FOLLOW_SECONDS)):
            return


def _block(path: Path, position: int) -> list[bytes]:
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
        raise _LineTooLong
    return length


@dataclass(frozen=True)
class Step:
    """What every rank did in one step."""

    number: int
    events: dict[int, list[Event]]
    completed: frozenset[int]  # the ranks that went on from here, or finished

    def of(self, kind: type[E]) -> Iterator[tuple[int, E]]:
        for rank, own in self.events.items():
            yield from ((rank, event) for event in own if isinstance(event, kind))


class _Cursor:
    """A place in one rank's journal."""

    def __init__(self, journal: Journal) -> None:
        self._events = iter(journal)
        self._shift = 0
        self.finished = False
        self.next: Event | None = next(self._events, None)

    @property
    def waits(self) -> bool:
        return isinstance(self.next, Rejoined)

    def take(self, number: int) -> list[Event]:
        """The events of this step, up to the end of a Join."""
        taken = []
        while self.next is not None and self.next.step == number and not self.waits:
            taken.append(self.next)
            self.finished = self.finished or isinstance(self.next, Finished)
            self._advance()
        return taken

    def rejoin(self, number: int) -> None:
        """Go on from the end of a Join, and count the steps from `number`."""
        self._shift += number - (self.next.step if self.next else number)
        self._advance()

    def _advance(self) -> None:
        self.next = next(self._events, None)
        if self.next is not None:
            self.next.step += self._shift


def steps(journals: Sequence[Journal]) -> Iterator[Step]:
    """A rank that leaves Join early, or trains no model alone, has counted fewer steps. Then all go by the highest."""
    cursors = {journal.rank: _Cursor(journal) for journal in journals}
    while ahead := [(cursor.next.step, cursor) for cursor in cursors.values() if cursor.next is not None]:
        if all(cursor.waits for _, cursor in ahead):
            for _, cursor in ahead:
                cursor.rejoin(max(number for number, _ in ahead))
            continue
        number = min(number for number, cursor in ahead if not cursor.waits)
        by_rank = {rank: taken for rank, cursor in cursors.items() if (taken := cursor.take(number))}
        while _level_at(number, cursors.values()):  # the step goes on
            for rank, cursor in cursors.items():
                cursor.rejoin(number)
                if taken := cursor.take(number):
                    by_rank.setdefault(rank, []).extend(taken)
        completed = (rank for rank, cursor in cursors.items() if cursor.next is not None or cursor.finished)
        yield Step(number, by_rank, frozenset(completed))


def _level_at(number: int, cursors: Iterable[_Cursor]) -> bool:
    return {(cursor.waits, cursor.next.step) for cursor in cursors if cursor.next is not None} == {(True, number)}


def tail(path: Path, size: int) -> bytes:
    """The end of a file; nothing if it cannot be read."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - size))
            return file.read(size)
    except OSError:
        return b""


def tail_text(path: Path, size: int) -> str:
    return tail(path, size).decode(errors="replace")


def latest_step(path: Path) -> int:
    """Roughly where a journal that is still being written stands."""
    found = _STEP.findall(tail(path, 1 << 16))
    return int(found[-1]) if found else 0


def has_finished(path: Path) -> bool:
    return b"\n" + _FINISHED in tail(path, 200)
