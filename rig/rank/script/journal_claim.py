"""Claims a rank's journal for a process of a watched script, once its rank is known."""

import contextlib
import faulthandler
import itertools
import os
import signal
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TextIO

from rig.errors import from_signal_handler
from rig.rank.script.background_writer import BackgroundWriter
from rig.rank.script.spec import ScriptSpec
from rig.store.events import ALGORITHM, Event, Phase
from rig.store.folder import STACK_SIGNAL, RankFolder, write_atomically
from rig.store.writer import JournalWriter

_MOST_EARLY_EVENTS = 100_000
_Files = tuple[RankFolder, JournalWriter, TextIO]  # the last is for stacks


class JournalClaim:
    """A script may launch its ranks several times. Each launch takes the next attempt that has its world size.

    Until it is a rank, the script's first process keeps its journal in the attempt's `script` folder.
    No failure of the file system is raised here. Without a journal, events only count as heartbeats.
    """

    def __init__(self, spec: ScriptSpec) -> None:
        self._spec, self._run, self._attempt = spec, spec.run_folder, spec.attempt
        self._writer: JournalWriter | None = None
        self._stacks: TextIO | None = None
        self._early: list[Event] = []
        self._storage = BackgroundWriter(spec)
        self._lock, self._pid = threading.RLock(), os.getpid()
        self._inherited: list[object] = []
        self.folder: RankFolder | None = None
        self.rank: tuple[int, int] | None = None  # the rank, and the number of ranks
        if not spec.starts_ranks:
            self.rank = spec.rank, spec.ranks
            self._move(partial(self._create, self._run.rank(spec.attempt, spec.rank), spec.rank))
        else:
            self._move(self._create_first)

    @property
    def launch(self) -> list[RankFolder]:
        """The folders of all ranks that were started together with this one, its own included."""
        if self.folder is None or self.rank is None:
            return []
        return [self._run.rank(self._attempt, rank) for rank in range(self.rank[1])]

    def write(self, event: Event) -> None:
        if self.rank is None:
            if isinstance(event, Phase) and self._early and isinstance(self._early[-1], Phase):
                self._early.pop()
            if len(self._early) < _MOST_EARLY_EVENTS:
                self._early.append(event)
        with self._lock:
            if (writer := self._writer) is None or writer.broken:
                self._storage.heartbeat()
            elif writer.is_local and self._storage.has_caught_up:  # the spool is on no mount that could stall
                self._write_to_spool(writer, event)
            elif not self._storage.write(partial(writer.append, line := writer.encode(event)), len(line)):
                writer.broken = True

    def heartbeat(self) -> None:
        """For progress after the journal's end."""
        self._storage.heartbeat()

    def announce_limit(self) -> None:
        self._storage.notify("limit")

    def spool(self) -> Path | None:
        """The folder on this node to which the journal is now written, if it is."""
        writer, folder = self._writer, self.folder
        return self._spec.spool_of(folder) if folder and writer and writer.is_local and not writer.broken else None

    def flush(self) -> None:
        """Wait until the queued events are written."""
        self._storage.complete(lambda: None)

    def take(self, rank: int, ranks: int) -> None:
        self._move(partial(self._create_in_launch, rank, ranks))
        self.rank, early, self._early = (rank, ranks), self._early, []
        for event in early:
            self.write(event)

    def leave(self, status: int) -> None:
        """The supervisor can read the exit status of its own child only."""
        writer, folder = self._writer, self.folder if self.rank is not None and self._spec.starts_ranks else None

        def finish() -> None:
            if writer is not None:
                writer.close()
            if folder is not None:
                write_atomically(folder.status, str(status).encode())
                self._storage.notify("change")

        if writer is not None:
            self._storage.complete(finish)
        self.forget()

    def forget(self) -> None:
        if os.getpid() != self._pid:
            self._inherited.append(self._writer)  # on NFS, closing it would wait for the server
            self._lock, self._pid, self._storage = threading.RLock(), os.getpid(), BackgroundWriter(self._spec)
        self._writer = self.folder = self.rank = None
        self._early = []

    def release_signals(self) -> None:
        if self._stacks is not None:
            _restore_signal()
            self._storage.write(self._stacks.close)
        self._storage.close()

    def _write_to_spool(self, writer: JournalWriter, event: Event) -> None:
        self._storage.heartbeat()  # writes to a file that someone has deleted succeed, and show no progress
        try:
            writer.append(writer.encode(event))
        except (OSError, ValueError) as error:
            if from_signal_handler(error):
                raise
            writer.broken = True
            self._storage.notify("problem", f"its spool {self._spec.spool} failed: {error}")

    def _move(self, create: Callable[[], _Files | None]) -> None:
        created: list[_Files | None] = []
        earlier, earlier_stacks = self._writer, self._stacks
        in_time = self._storage.complete(lambda: created.append(create()))
        self._writer = self.folder = None
        if earlier is not None:
            self._storage.write(earlier.close)
        if not (in_time and created and created[0]):
            self._storage.close()
            return
        self.folder, self._writer, self._stacks = created[0]
        if os.getpid() != self._spec.supervisor and (earlier_stacks is not None or not faulthandler.is_enabled()):
            faulthandler.enable(self._stacks)
        if callable(signal.getsignal(STACK_SIGNAL)):  # submitit saves a checkpoint on it
            _restore_signal()
        else:
            faulthandler.register(STACK_SIGNAL, self._stacks)
        if earlier_stacks is not None:
            self._storage.write(earlier_stacks.close)

    def _create_first(self) -> _Files | None:
        with contextlib.suppress(FileExistsError):
            return self._create(self._run.script(self._spec.attempt), 0)
        return None

    def _create_in_launch(self, rank: int, ranks: int) -> _Files:
        for attempt in itertools.count(self._spec.attempt):
            if self._launch_has(attempt, ranks):
                (folder := self._run.rank(attempt, rank)).path.mkdir(exist_ok=True)
                with contextlib.suppress(FileExistsError):
                    files, self._attempt = self._create(folder, rank), attempt
                    break
        write_atomically(folder.process, str(os.getpid()).encode())
        self._storage.notify("change")
        return files

    def _launch_has(self, attempt: int, ranks: int) -> bool:
        (path := self._run.ranks(attempt)).parent.mkdir(exist_ok=True)
        with contextlib.suppress(FileExistsError):  # creating a link is atomic
            path.symlink_to(str(ranks))
        return str(path.readlink()) == str(ranks)

    def _create(self, folder: RankFolder, rank: int) -> _Files:
        folder.path.mkdir(parents=True, exist_ok=True)
        # Nothing follows the script's first process while it is no rank, so its steps could not be deleted.
        spool = None if folder == self._run.script(self._spec.attempt) else self._spec.spool_of(folder)
        writer = JournalWriter(folder.journal, self._spec.run_id, rank, ALGORITHM, spool)
        return folder, writer, folder.stack.open("w")


def _restore_signal() -> None:
    """faulthandler restores the handler that it replaced, even if the program has set another since."""
    faulthandler.unregister(STACK_SIGNAL)
    if callable(own := signal.getsignal(STACK_SIGNAL)):
        with contextlib.suppress(ValueError):  # only the main thread may
            signal.signal(STACK_SIGNAL, own)
