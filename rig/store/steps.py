"""Reads the journals of all ranks together, a step at a time, also while they are being written."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import TypeVar

import numpy as np
from msgspec import structs

from rig.store.events import Event, Finished, Reduced, Rejoined, Updating
from rig.store.reader import Gap, Journal, Place
from rig.store.segments import Position, Span
from rig.store.templates import Template, Words

E = TypeVar("E", bound=Event)
_UNPAIRED = "the later steps cannot be paired with those of the other ranks"


@dataclass(frozen=True)
class Step:
    """What every rank did in one step."""

    number: int
    events: dict[int, list[Event]]
    completed: frozenset[int]  # the ranks that went on from here, or finished
    missing: range | None = field(default=None, kw_only=True)  # the steps just before it whose records were deleted

    def of(self, kind: type[E]) -> Iterator[tuple[int, E]]:
        if any(issubclass(each, kind) for each in self.kinds):
            for rank, own in self.events.items():
                yield from ((rank, event) for event in own if isinstance(event, kind))

    @cached_property
    def kinds(self) -> set[type[Event]]:
        return set(map(type, chain.from_iterable(self.events.values())))


@dataclass(frozen=True)
class Window:
    """One rank's consecutive steps with one template. The first two are the last that `Steps` gave or skipped."""

    template: Template
    rows: Words
    rare: dict[int, list[Event]]  # by row
    spans: list[Span]


@dataclass
class Cursor:
    """What has been read of one rank's journal, and not yet taken."""

    place: Place
    pending: deque[Event] = field(default_factory=deque)  # with the rank's own step numbers
    shift: int = 0
    finished: bool = False
    first_updates: int = 0  # as in the last `Updating` that was taken

    @property
    def step(self) -> int:
        return self.pending[0].step + self.shift

    @property
    def waits(self) -> bool:
        return bool(self.pending) and isinstance(self.pending[0], Rejoined)

    def upcoming(self, kind: type[E]) -> Iterator[E]:
        """Those events of the rank's next step."""
        return (each for each in self.pending if isinstance(each, kind) and each.step == self.pending[0].step)

    def take(self, number: int) -> list[Event]:
        """The events of this step, up to the end of a Join."""
        taken = []
        while self.pending and self.step == number and not isinstance(self.pending[0], Rejoined | Gap):
            taken.append(event := self.pending.popleft())
            event.step, self.finished = number, self.finished or isinstance(event, Finished)
            if isinstance(event, Updating):
                self.first_updates = max(self.first_updates, event.first_updates)
        return taken

    @property
    def has_new_model(self) -> bool:
        return any(each.first_updates > self.first_updates for each in self.upcoming(Updating))

    def rejoin(self, number: int) -> None:
        """Go on from the end of a Join, and count the steps from `number`."""
        if self.pending:
            self.shift = number - self.pending.popleft().step


@dataclass
class Progress:
    """All that `Steps` needs to go on in another process."""

    cursors: dict[int, Cursor]
    last: int = -1  # the latest step that was given or skipped
    resume_at: int | None = None  # after a gap: the first step that all ranks have
    obstacle: str = ""  # why the steps after a gap cannot be judged

    @classmethod
    def at_start(cls, ranks: Iterable[int]) -> "Progress":
        return cls({rank: Cursor(Place()) for rank in ranks})


class Steps:
    """A rank that leaves Join early, or trains no model alone, has counted fewer steps. Then all go by the highest."""

    def __init__(self, journals: Sequence[Journal], progress: Progress | None = None) -> None:
        self.journals = {journal.rank: journal for journal in journals}
        self.progress = progress or Progress.at_start(self.journals)
        self._cursors = self.progress.cursors
        for rank, journal in self.journals.items():
            journal.place, journal.problem = self._cursors[rank].place, None

    def __iter__(self) -> Iterator[Step]:
        return iter(self.next, None)

    def next(self, live: bool = False) -> Step | None:
        """`None` at the end. If `live`, also while some rank has not completed the step."""
        progress, cursors = self.progress, self._cursors.values()
        while not progress.obstacle and all(self._fill(rank, live) for rank in self._cursors):
            if not (ahead := [cursor for cursor in cursors if cursor.pending]):
                return None
            if gaps := [cursor.step for cursor in ahead if isinstance(cursor.pending[0], Gap)]:
                progress.resume_at = max(*gaps, progress.last + 1)
                progress.obstacle = _UNPAIRED if any(cursor.shift for cursor in cursors) else ""
            elif progress.resume_at is not None and not _are_paired(ahead):
                progress.obstacle = _UNPAIRED
            elif progress.resume_at is not None and any(cursor.has_new_model for cursor in ahead):
                progress.obstacle = "they had the start of a new model, without which its steps cannot be judged"
            elif all(cursor.waits for cursor in ahead):
                highest = max(cursor.step for cursor in ahead)
                for cursor in ahead:
                    cursor.rejoin(highest)
            else:
                return self._take(min(cursor.step for cursor in ahead if not cursor.waits))
        for journal in self.journals.values() if progress.obstacle else ():
            deleted = f"records from step {progress.last + 1:,} on were deleted before they were judged"
            journal.problem = f"{deleted}, and {progress.obstacle}"
        return None

    def may_go_on(self, rank: int | None) -> bool:
        """Whether there is such a rank, and it may write more steps."""
        return rank is not None and not self.journals[rank].is_closed()

    def _take(self, number: int) -> Step:
        progress, cursors = self.progress, self._cursors
        by_rank = {rank: taken for rank, cursor in cursors.items() if (taken := cursor.take(number))}
        while {(each.waits, each.step) for each in cursors.values() if each.pending} == {(True, number)}:
            for rank, cursor in cursors.items():  # the step goes on
                cursor.rejoin(number)
                if taken := cursor.take(number):
                    by_rank.setdefault(rank, []).extend(taken)
        completed = frozenset(rank for rank, cursor in cursors.items() if cursor.pending or cursor.finished)
        missing = None if progress.resume_at is None else range(progress.last + 1, number)
        progress.last, progress.resume_at = number, None
        return Step(number, by_rank, completed, missing=missing)

    def _fill(self, rank: int, live: bool) -> bool:
        """Read the rank's next step, and the start of the one after it. False if they are not there yet."""
        cursor, first = self._cursors[rank], self.progress.resume_at
        pending = cursor.pending
        while True:
            while first is not None and pending and pending[0].step < first + isinstance(pending[0], Gap):
                cursor.finished |= isinstance(pending.popleft(), Finished)
            if pending and pending[-1].step > pending[0].step:
                return True
            if not (events := self.journals[rank].read(live, first or 0)):
                return not live or cursor.finished or any(isinstance(each, Finished) for each in pending)
            pending += events

    def window(self, rank: int, most: int) -> Window | None:
        """`None` unless the last two steps are whole rows of this rank's, with one template."""
        cursor = self._cursors[rank]
        place, pending = cursor.place, cursor.pending
        back = 3 if pending else 2  # the next step may have been read already
        if len(place.recent) < back or place.ended or (pending and pending[0].step != pending[-1].step):
            return None
        first, runs = self.progress.last - 1 - cursor.shift, self.journals[rank].runs(place.recent[-back], most)
        count, parts, rare = 0, [], dict[int, list[Event]]()
        for run in runs:
            if run.template is not runs[0].template or run.span.follows_gap:
                break
            if run.rare:
                rare[count] = [structs.replace(each, step=each.step + cursor.shift) for _, each in run.rare]
            good, wanted = len(run.steps), range(first + count, first + count + len(run.steps))
            if run.steps != [*wanted]:
                good = next(at for at, step in enumerate(run.steps) if step != wanted[at])
            parts.append(run.rows[:good])
            count += good
            if good < len(run.steps):
                break
        if count < 2:
            return None
        rows = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return Window(runs[0].template, rows, rare, [run.span for run in runs])

    def skip(self, count: int, spans: Mapping[int, list[Span]]) -> None:
        """Pass over the next steps. Each rank's window must have at least one more."""
        self.progress.last += count
        for rank, cursor in self._cursors.items():
            *cursor.place.recent, cursor.place.packed = (_before(spans[rank], count + each) for each in range(3))
            cursor.pending.clear()


def _are_paired(cursors: Sequence[Cursor]) -> bool:
    """The end of a Join may have been in the gap. DDP's count of reductions shows that, but there is none in Join."""
    by_ddp = ("DDP", "a communication hook")
    indices = {next((each.index for each in own.upcoming(Reduced) if each.by in by_ddp), None) for own in cursors}
    return len(indices) == 1 and not any(each.in_join for own in cursors for each in own.upcoming(Updating))


def _before(spans: list[Span], row: int) -> Position:
    for span in spans:
        if row < span.rows:
            break
        row -= span.rows
    return span.before(row)
