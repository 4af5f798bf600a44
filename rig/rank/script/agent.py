"""Installs the hooks in one process of a watched script. Its own failures never reach the script."""

import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from rig.errors import from_signal_handler
from rig.rank.script.journal_claim import JournalClaim
from rig.rank.script.order import Order
from rig.rank.watchdog import Watchdog
from rig.store import events
from rig.store.events import (
    Collective,
    Crashed,
    Event,
    Finished,
    Phase,
    Raised,
    Started,
    Unchecked,
    Unwatched,
    Updating,
)

if TYPE_CHECKING:
    from rig.rank.script.hooking import Hooking

_HEARTBEAT_SECONDS = 0.2
_TAKEN = "RIG_WATCH_TAKEN"  # the place of the rank that this process descends from


class Agent:
    def __init__(self, order: Order) -> None:
        self._order, self._pid = order, os.getpid()
        self._claim = JournalClaim(order, events.algorithm(order.on_gpus))
        self._hooking: Hooking | None = None
        self._watchdog: Watchdog | None = None
        self._last_event, self._step = time.time(), 0
        self._last_training = 0.0
        self._ended = self._child_failed = False
        self._begin()
        self._restart_watchdog()
        os.register_at_fork(after_in_child=self._forked)

    def attach(self, late: bool = False) -> None:
        """Install the hooks. torch has been imported; if `late`, models may have been built too."""
        with self._harmless("the script"):
            from rig.rank.script.hooking import Hooking

            self._hooking = Hooking(self._order, self._write, self._grouped)
            self._begin()
            if late:
                self._hooking.discover()

    def detach(self) -> None:
        if self._hooking is not None:
            self._hooking.close()
        self._hooking, self._ended = None, True
        self._claim.release_signals()
        if self._order.rank is None:
            os.environ.pop(_TAKEN, None)

    def progress(self) -> float:
        """A value that changes as long as training goes on."""
        return self._last_training

    def heartbeat(self, activity: str) -> None:
        if time.time() - self._last_event > _HEARTBEAT_SECONDS and not self._ended:
            self._tell(Phase(name=activity))

    def child_failed(self) -> None:
        self._child_failed = True

    def end(self, status: int, error: BaseException | None) -> None:
        if self._ended or os.getpid() != self._pid:
            return
        self._ended = True
        self._restart_watchdog()
        with self._harmless("the script's end"):
            if error is not None and self._claim.folder is None and (place := _place_in_environment()):
                self._claim.take(*place)
            if self._claim.folder is not None:
                self._journal_end(status, error)
        self._claim.leave(status)

    def _journal_end(self, status: int, error: BaseException | None) -> None:
        if self._child_failed and self._claim.place is None and error is None:
            self._tell(Unwatched(what="A process that the script started failed before it was a rank."))
        if self._hooking is not None:
            self._hooking.journal_end(status, error)
        elif error is not None:
            self._tell(Crashed(errors=[_outline(error)]))
        elif not status:
            self._tell(Finished())

    def _begin(self) -> None:
        torch = getattr(sys.modules.get("torch"), "__version__", "")
        self._tell(Started(torch=str(torch), device=None, emulated=bool(self._order.virtual_gpus)))

    def _tell(self, event: Event) -> None:
        event.step, event.time = self._step, time.time()
        self._write(event)

    def _write(self, event: Event) -> None:
        self._last_event, self._step = max(self._last_event, event.time), event.step
        if not isinstance(event, Phase):
            self._last_training = self._last_event
        if self._claim.place is None and isinstance(event, Updating):
            self._take(*(_place_in_environment() or (0, 1)))
        self._claim.write(event)

    def _grouped(self, rank: int, ranks: int) -> None:
        """The script is making its default process group."""
        if self._order.rank is not None or self._claim.place == (rank, ranks) or self._hooking is None:
            return
        with self._harmless("a new rank"):
            if self._claim.place is not None:  # it has trained alone before
                self._hooking.journal_end(0, None)
                self._claim.leave(0)
                self._start_afresh(self._hooking)
            elif os.getpid() != self._pid:
                self._pid, self._ended = os.getpid(), False
                self._start_afresh(self._hooking)
            self._take(rank, ranks)

    def _start_afresh(self, hooking: "Hooking") -> None:
        hooking.restart()
        self._step = 0
        self._begin()

    def _take(self, rank: int, ranks: int) -> None:
        self._claim.take(rank, ranks)
        if ranks > 1:
            os.environ[_TAKEN] = f"{rank}/{ranks}"
        self._restart_watchdog()

    def _restart_watchdog(self) -> None:
        if self._watchdog is not None:
            self._watchdog.stop()
        if self._claim.folder is not None and not self._ended:
            self._watchdog = Watchdog(
                self._claim.folder, lambda: self._last_event, self._collective, self._order.supervisor
            )

    def _collective(self) -> Collective | None:
        return self._hooking.collective() if self._hooking else None

    def _forked(self) -> None:
        """Most likely a data loader, unless it goes on to make a process group."""
        self._ended = True
        self._claim.forget()
        if self._hooking is not None:
            self._hooking.pause()

    @contextmanager
    def _harmless(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if from_signal_handler(error):
                raise
            traceback.print_exc()
            reason = f"the rig's hook failed: {type(error).__name__}: {error}"
            self._tell(Unchecked(family="run", what=what, reason=reason, rig_failed=True))


def _place_in_environment() -> tuple[int, int] | None:
    rank, ranks = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
    if os.environ.get(_TAKEN) == f"{rank}/{ranks}":  # a helper inherits its rank's variables
        return None
    return (int(rank), int(ranks)) if rank.isdecimal() and ranks.isdecimal() and int(rank) < int(ranks) else None


def _outline(error: BaseException) -> Raised:
    """Of an exception that came before torch."""
    frames = traceback.extract_tb(error.__traceback__)
    where = f"{Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else None
    return Raised(type=type(error).__name__, message=str(error).encode(errors="backslashreplace").decode(), where=where)
