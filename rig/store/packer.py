"""Moves a rank's events from its spool into the segments in the run's folder, and bounds their size on disk."""

import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from rig.store import lines, segments
from rig.store.events import MAKING_THE_BATCH, Crashed, Event, Finished, Phase
from rig.store.folder import RankFolder, read_shared, write_atomically
from rig.store.writer import spool_file

SEGMENT_BYTES = 4 << 20
MOST_BYTES = 84 << 20  # of the closed segments. With the open one and the first lines, a rank stays under 100 MB
MOST_KEPT = 8  # segments around findings
_MOST_STEP_BYTES = 64 << 20  # of lines; a longer step takes several rows
_LASTING_PHASES = ("backward", MAKING_THE_BATCH)  # any other matters only in the step at which a rank stopped


class Kept(msgspec.Struct, kw_only=True):
    """By rank, the segments around the findings, the most important first."""

    format: int = 1
    segments: dict[int, list[int]]


def _spooled(spool: Path) -> list[int]:
    try:
        return sorted(int(each.stem) for each in spool.iterdir())
    except FileNotFoundError:
        return []


def spool_progress(spool: Path) -> tuple[int, int]:
    """It changes whenever the rank writes an event to the spool."""
    with contextlib.suppress(OSError, ValueError):
        return (number := max(_spooled(spool))), spool_file(spool, number).stat().st_size
    return 0, 0


class Packer:
    """One for each rank and attempt. It touches the run's folder only once the rank has begun to use its spool."""

    def __init__(self, folder: RankFolder, spool: Path, run_id: str, rank: int) -> None:
        self._folder, self._spool, self._rank, self._seed = folder, spool, rank, segments.seed(run_id, rank)
        self.step = 0
        """The latest that the spool has had."""
        self.problem: str | None = None
        """Why the segments could not be written. Nothing more is written then, and the run cannot pass."""
        self._source = self._offset = 0  # in the spool
        self._open: list[bytes] = []  # the lines of the step that has not ended
        self._events: list[Event] = []
        self._open_bytes, self._in_tail = 0, True
        self._broken_step: int | None = None  # some of its events were lost. -1: that of the next event
        self._serial = self._segment = 0
        self._sizes: dict[int, int] = {0: 0}  # of the segments
        self._encoder = segments.Encoder(self._seed)
        self._file: BinaryIO | None = None
        self._records: list[bytes] = []

    def flush(self, last: bool = False) -> None:
        """Store the steps that have ended. The open one too, if `last`, or if the rank has ended or had no event."""
        quiet = True
        try:
            for line in self._new_lines():
                quiet = False
                if self.problem is None:
                    self._add(line)
            if self.problem is None:
                self._write()
                if quiet or last or any(isinstance(each, Finished | Crashed) for each in self._events):
                    self._write_tail()
        except OSError as error:
            self.problem = error.strerror or str(error)

    def close(self) -> None:
        """After the rank has ended. The spool may then be deleted."""
        self.flush(last=True)
        if self._file is not None:
            with contextlib.suppress(OSError):
                self._file.close()

    def _new_lines(self) -> Iterator[bytes]:
        numbers = _spooled(self._spool)
        for number in numbers:  # all but the last are complete
            path = spool_file(self._spool, number)
            try:
                with path.open("rb") as file:
                    if number != self._source:
                        self._lose_events(number)
                    file.seek(self._offset)
                    content = file.read()  # in one piece: the rest of a line may arrive after its start was read
            except FileNotFoundError:
                continue
            whole = [line for line in io.BytesIO(content) if line.endswith(b"\n")]
            self._offset += sum(map(len, whole))
            if number != numbers[-1]:
                self._source, self._offset = number + 1, 0
                path.unlink(missing_ok=True)
            yield from whole

    def _lose_events(self, source: int) -> None:
        """A serial number is left out, which tells the reader."""
        self._source, self._offset, self._broken_step, self._serial = source, 0, -1, self._serial + 1
        self._begin_step()

    def _add(self, line: bytes) -> None:
        try:
            event: Event = lines.DECODER.decode(line)
        except lines.UNREADABLE:
            self.problem = f"{self._spool} holds a damaged line"
            return
        if self._broken_step in (-1, event.step):
            self._broken_step = event.step
            return
        if self._events and (event.step > self.step or self._open_bytes > _MOST_STEP_BYTES):
            self._pack(_without_heartbeats(self._events) or self._events[-1:])
        if _is_passing(event) and len(self._events) > 1 and _is_passing(self._events[-1]):
            self._events.pop()
            self._open_bytes -= len(self._open.pop())
        self._events.append(event)
        self._open.append(line)
        self.step, self._open_bytes, self._in_tail = event.step, self._open_bytes + len(line), False

    def _begin_step(self) -> None:
        self._events, self._open, self._open_bytes = [], [], 0

    def _pack(self, events: list[Event]) -> None:
        if self._sizes[self._segment] >= SEGMENT_BYTES:
            self._next_segment()
        self._records.append(record := self._encoder.step(self._serial, events))
        self._sizes[self._segment] += len(record)
        self._serial += 1
        self._begin_step()

    def _write(self) -> None:
        if self._records:
            self._file = self._file or self._folder.segment(self._segment).open("xb")
            content, self._records = b"".join(self._records), []
            self._file.write(content)
            self._file.flush()
            os.fdatasync(self._file.fileno())  # or else NFS holds it back

    def _write_tail(self) -> None:
        if self._open and not self._in_tail:
            events = [lines.DECODER.decode(line) for line in self._open]
            write_atomically(self._folder.tail, segments.Encoder(self._seed).step(self._serial, events))
            self._in_tail = True

    def _next_segment(self) -> None:
        self._records.append(self._encoder.end())
        self._write()
        assert self._file is not None
        self._file.close()
        if sum(self._sizes.values()) > MOST_BYTES:
            self._delete_oldest()
        self._segment += 1
        self._file, self._encoder, self._sizes[self._segment] = None, segments.Encoder(self._seed), 0

    def _delete_oldest(self) -> None:
        kept: list[int] = []
        with contextlib.suppress(*lines.UNREADABLE):
            kept = msgspec.json.decode(read_shared(self._folder.kept), type=Kept).segments.get(self._rank, [])
        for number in [each for each in self._sizes if each not in (*kept[:MOST_KEPT], self._segment)]:
            if sum(self._sizes.values()) > MOST_BYTES:
                self._folder.segment(number).unlink(missing_ok=True)
                del self._sizes[number]


def _is_passing(event: Event) -> bool:
    return isinstance(event, Phase) and event.name not in _LASTING_PHASES


def _without_heartbeats(events: list[Event]) -> list[Event]:
    """They come by the clock, and would give every step another template."""
    firsts = {each.name: each for each in reversed(events) if isinstance(each, Phase) and not _is_passing(each)}
    return [each for each in events if not isinstance(each, Phase) or firsts.get(each.name) is each]
