"""Reads a rank's journal as a stream, so that memory does not grow with a run's length."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from rig.store import lines, segments
from rig.store.events import JOURNAL_FORMAT, Event, Finished, Header
from rig.store.folder import RankFolder, stat_shared
from rig.store.segments import Damaged, Position, Run, Segments

_FINISHED = b'\n{"kind":"finished"'
_STEP = re.compile(rb'\n\{"kind":"\w+","step":(\d+)')
_RECENT = 3


class _Versioned(msgspec.Struct):
    format: int


class Gap(Event):
    """Not stored: the records before this step were deleted before they were read."""


class Place(msgspec.Struct):
    """How far a journal has been read."""

    algorithm: str | None = None
    offset: int = 0
    line: int = 0
    step: int = 0
    packed: Position | None = None  # once the lines have ended
    recent: list[Position] = []  # of the last rows
    ended: bool = False


class Journal:
    """One rank's events, up to the first that cannot be trusted. `problem` then says why."""

    def __init__(self, path: Path, run_id: str, rank: int) -> None:
        self.path, self.run_id, self.rank = path, run_id, rank
        self.problem: str | None = None
        self.place = Place()
        self.segments = Segments(RankFolder(path.parent), segments.seed(run_id, rank))
        self._latest: Run | None = None  # it keeps its template in memory, for the next rows

    @property
    def algorithm(self) -> str | None:
        return self.place.algorithm

    def __iter__(self) -> Iterator[Event]:
        self.place, self.problem = Place(), None
        while events := self.read():
            yield from (each for each in events if not isinstance(each, Gap))

    def read(self, live: bool = False, first: int = 0) -> list[Event]:
        """The next events; none at the end. Steps before `first` may be left out.

        `live`: the journal is still being written, so what is missing or incomplete is only not there yet.
        """
        events: list[Event] = []
        problem = None
        try:
            while self.place.packed is None and not events and not self.place.ended and self._read_lines(events, live):
                pass
            if self.place.packed is not None and not events and not self.place.ended:
                self._read_row(events, live, first)
        except Damaged as error:
            problem = str(error)
        except OSError as error:
            problem = f"its journal cannot be read: {error.strerror}"
        except lines.LineTooLong:
            problem = f"a line of {self.path} is longer than {lines.MAX_LINE_BYTES >> 20} MiB, which is the limit"
        except MemoryError:
            problem = f"a line of {self.path} does not fit into the memory that this process may use"
        if problem and not live:
            self.problem, self.place.ended = problem, True
        return events

    def runs(self, start: Position, most: int) -> list[Run]:
        """Up to `most` rows, as far as they can be read. This does not move the place."""
        found: list[Run] = []
        with contextlib.suppress(Damaged, OSError):
            found.extend(self.segments.runs(start, most))
        return found

    def is_closed(self) -> bool:
        """Whether the rank has finished and exited, after its first lines. Its tail does not change any more."""
        with contextlib.suppress(Damaged, OSError):
            return bool(stat_shared(RankFolder(self.path.parent).ending)) and _finishes(self.segments.tail())
        return False

    def _read_lines(self, events: list[Event], live: bool) -> bool:
        place, block = self.place, lines.block(self.path, self.place.offset)
        for line in block or [b""] * (not place.line):
            if live and not line.endswith(b"\n"):
                return False
            if not place.line:
                self._read_header(line)
            elif line.endswith(lines.CONTINUED):
                if line != lines.continued(place.line + 1):
                    raise Damaged(f"line {place.line + 1} of its journal is not the one that was written there")
                place.packed = Position()
                return False
            else:
                events.append(self._event(line, place.line + 1))
            place.offset, place.line = place.offset + len(line), place.line + 1
        return bool(block)

    def _read_header(self, line: bytes) -> None:
        try:
            if not 1 <= (found := msgspec.json.decode(line, type=_Versioned).format) <= JOURNAL_FORMAT:
                raise Damaged(f"its journal has format {found}, and this release reads up to format {JOURNAL_FORMAT}")
            header = msgspec.json.decode(line, type=Header)
        except lines.UNREADABLE:
            raise Damaged("its journal has no header") from None
        if (header.run_id, header.rank) != (self.run_id, self.rank):
            raise Damaged(f"its journal is that of rank {header.rank} of run {header.run_id}")
        self.place.algorithm = header.fingerprint

    def _event(self, line: bytes, number: int) -> Event:
        try:
            event: Event = lines.DECODER.decode(line)
        except lines.UNREADABLE as error:
            state = "damaged" if line.endswith(b"\n") else "cut short"
            state += ": it is nested too deeply" if isinstance(error, RecursionError) else ""
            raise Damaged(f"line {number} of its journal is {state}") from None
        if event.step < self.place.step:
            raise Damaged(f"line {number} of its journal goes back to step {event.step}")
        if isinstance(event, Finished) and event.line not in (None, number):
            raise Damaged(f"its journal ends at line {number}, and {event.line} were written")
        self.place.step = event.step
        return event

    def _read_row(self, events: list[Event], live: bool, first: int) -> None:
        place = self.place
        assert place.packed is not None
        while run := next(self.segments.runs(place.packed, 1), None):
            if (step := run.steps[0]) >= first:
                events += [Gap(step=step)] * run.span.follows_gap + run.first_events()
            place.recent = [*([] if run.span.follows_gap else place.recent[1 - _RECENT :]), run.span.start]
            place.packed, self._latest = run.span.end, run
            if events:
                return
        if live and self.is_closed():
            # On NFS, the end of the last segment may show later than the tail.
            if (run := self.segments.tail()) and run.span.end.serial == place.packed.serial + 1:
                events += run.first_events()
                place.ended = True
        elif not live:
            place.ended, run = True, self.segments.tail()
            if run and (ahead := run.span.end.serial - place.packed.serial) > 0:  # or else a segment has that step
                events += [Gap(step=run.steps[0])] * (ahead > 1) + run.first_events()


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
    """Roughly where a file of a journal's lines stands. `Packer.step` has the later steps."""
    found = _STEP.findall(tail(path, 1 << 16))
    return int(found[-1]) if found else 0


def has_finished(path: Path) -> bool:
    if not (end := tail(path, 200)).endswith(lines.CONTINUED):
        return _FINISHED in end
    with contextlib.suppress(OSError, Damaged, *lines.UNREADABLE):
        header = msgspec.json.decode(lines.block(path, 0)[0], type=Header)
        return _finishes(Journal(path, header.run_id, header.rank).segments.tail())
    return False


def _finishes(run: Run | None) -> bool:
    return run is not None and any(isinstance(event, Finished) for _, event in run.rare)
