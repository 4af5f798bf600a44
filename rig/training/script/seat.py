"""Where a process's events go: to its rank's journal, once it is known to be a rank."""

import contextlib
import faulthandler
import itertools
import os
import signal
from typing import TextIO

from rig.journal.events import FORMAT, Event, Header, Phase
from rig.journal.folder import STACK_SIGNAL, RankFolder, RunFolder, write_atomically
from rig.journal.writer import JournalWriter
from rig.training.script.order import Order

_MOST_EARLY_EVENTS = 100_000


class Seat:
    """A script may launch its ranks several times. Each launch takes the next attempt that has its world size.

    Until it is a rank, the script's first process keeps its journal in the attempt's `script` folder.
    """

    def __init__(self, order: Order, algorithm: str) -> None:
        self._order, self._algorithm, self._run = order, algorithm, RunFolder.at(order.folder, "")
        self._writer: JournalWriter | None = None
        self._stacks: TextIO | None = None
        self._early: list[Event] = []
        self.folder: RankFolder | None = None
        self.place: tuple[int, int] | None = None  # the rank, and the number of ranks
        if order.rank is not None:
            self.place = order.rank, order.ranks
            self._open(self._run.rank(order.attempt, order.rank), order.rank)
        else:
            with contextlib.suppress(FileExistsError):
                self._open(self._run.script(order.attempt), 0)

    def write(self, event: Event) -> None:
        if self.place is None:
            if isinstance(event, Phase) and self._early and isinstance(self._early[-1], Phase):
                self._early.pop()
            if len(self._early) < _MOST_EARLY_EVENTS:
                self._early.append(event)
        if self._writer is not None:
            self._writer.write(event)
        elif isinstance(event, Phase):
            with contextlib.suppress(OSError), self._run.script(self._order.attempt).pulse.open("ab") as pulse:
                pulse.write(b".")

    def take(self, rank: int, ranks: int) -> None:
        for attempt in itertools.count(self._order.attempt):
            if self._launch_has(attempt, ranks):
                with contextlib.suppress(FileExistsError):
                    self._open(folder := self._run.rank(attempt, rank), rank)
                    break
        write_atomically(folder.process, str(os.getpid()).encode())
        self.place, early, self._early = (rank, ranks), self._early, []
        for event in early:
            self.write(event)

    def leave(self, status: int) -> None:
        """The supervisor learns the status of no process but its own child."""
        if self.folder is not None and self.place is not None and self._order.rank is None:
            with contextlib.suppress(OSError):
                write_atomically(self.folder.status, str(status).encode())
        self.forget()

    def forget(self) -> None:
        if self._writer is not None:
            self._writer.close()
        self._writer = self.folder = self.place = None
        self._early = []

    def release_signals(self) -> None:
        if self._stacks is not None:
            _give_back_signal()
            self._stacks.close()

    def _launch_has(self, attempt: int, ranks: int) -> bool:
        (path := self._run.ranks(attempt)).parent.mkdir(exist_ok=True)
        with contextlib.suppress(FileExistsError):  # a link is made whole or not at all
            path.symlink_to(str(ranks))
        return str(path.readlink()) == str(ranks)

    def _open(self, folder: RankFolder, rank: int) -> None:
        folder.path.mkdir(parents=True, exist_ok=True)
        header = Header(format=FORMAT, run_id=self._order.run_id, rank=rank, fingerprint=self._algorithm)
        writer = JournalWriter(folder.journal, header)
        if self._writer is not None:
            self._writer.close()
        self._writer, self.folder = writer, folder
        earlier, self._stacks = self._stacks, folder.stack.open("w")
        if os.getpid() != self._order.supervisor and (earlier is not None or not faulthandler.is_enabled()):
            faulthandler.enable(self._stacks)
        if callable(signal.getsignal(STACK_SIGNAL)):  # submitit saves a checkpoint on it
            _give_back_signal()
        else:
            faulthandler.register(STACK_SIGNAL, self._stacks)
        if earlier is not None:
            earlier.close()


def _give_back_signal() -> None:
    """faulthandler puts back what it found, even over a handler that the program has set since."""
    faulthandler.unregister(STACK_SIGNAL)
    if callable(own := signal.getsignal(STACK_SIGNAL)):
        with contextlib.suppress(ValueError):  # only the main thread may
            signal.signal(STACK_SIGNAL, own)
