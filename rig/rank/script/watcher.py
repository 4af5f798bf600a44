"""Watches one process of a script, from before it imports torch to its exit. No failure here reaches the script."""

import os
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rig.errors import from_signal_handler
from rig.rank.script.journal_claim import JournalClaim
from rig.rank.script.spec import ScriptSpec
from rig.rank.spec import idle_beside
from rig.rank.watchdog import Watchdog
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
from rig.store.folder import RankFolder
from rig.text import printable

if TYPE_CHECKING:
    from rig.rank.script.step_limit import StepLimit
    from rig.rank.session import RankSession

_HEARTBEAT_SECONDS = 0.2
_TAKEN = "RIG_WATCH_TAKEN"  # the rank and world size of the rank that this process descends from


class ProcessWatcher:
    def __init__(self, spec: ScriptSpec) -> None:
        self._spec, self._pid = spec, os.getpid()
        self._claim = JournalClaim(spec)
        self._session: RankSession | None = None
        self._limit: StepLimit | None = None
        self._paused = ExitStack()
        self._watchdog: Watchdog | None = None
        self._last_event, self._step = time.time(), 0
        self._last_training = 0.0
        self._ended = self._child_failed = self._stopping = False
        self._record(Started(torch="", device=None, emulated=bool(spec.virtual_gpus)))
        self._restart_watchdog()
        os.register_at_fork(after_in_child=self._forked)

    def attach(self, late: bool = False) -> None:
        """Install the hooks. torch has been imported; if `late`, models may have been built too."""
        with self._contained("the script"):
            from rig.hooks import process_groups
            from rig.rank.session import RankSession

            if self._spec.max_steps is not None:
                from rig.rank.script.step_limit import StepLimit

                self._limit = StepLimit(self._spec.max_steps, self._claim, self._stop)
            self._session = RankSession(self._spec, self._write, on_group=self._on_group, limit=self._limit)
            self._let_run_ahead()
            if self._spec.listener is not None:
                process_groups.serve_store_on(self._session.hooks, self._spec.listener)
            if late:
                self._session.observer.models.discover()

    def detach(self) -> None:
        self._paused.close()
        if self._session is not None:
            self._session.close()
        self._session, self._ended = None, True
        self._claim.release_signals()
        if self._spec.starts_ranks:
            os.environ.pop(_TAKEN, None)

    def progress(self) -> float:
        """A value that changes as long as training goes on."""
        return self._last_training

    def heartbeat(self, activity: str) -> None:
        if time.time() - self._last_event > _HEARTBEAT_SECONDS and not self._ended:
            self._record(Phase(name=activity))

    def child_failed(self) -> None:
        self._child_failed = True

    def end(self, status: int, error: BaseException | None) -> None:
        if self._ended or os.getpid() != self._pid:
            return
        self._ended = True
        self._restart_watchdog()
        with self._contained("the script's end"):
            if error is not None and self._claim.folder is None and (rank := _rank_in_environment()):
                self._claim.take(*rank)
            if self._claim.folder is not None and not self._stopping:
                self._journal_end(status, error)
        self._claim.leave(status)

    def _stop(self, final_weights: bool) -> bool:
        """End the journal at the limit of `--max-steps`. False if it has ended, or is being ended."""
        if self._ended or self._stopping or self._session is None:
            return False
        self._stopping = True
        with self._contained("the last step"):
            self._session.stop(final_weights)
        return True

    def _journal_end(self, status: int, error: BaseException | None) -> None:
        if self._child_failed and self._claim.rank is None and error is None:
            self._record(Unwatched(what="A process that the script started failed before it was a rank."))
        if self._session is not None:
            self._session.end(status, error)
        elif error is not None:
            self._record(Crashed(errors=[_outline(error)]))
        elif not status:
            self._record(Finished())

    def _record(self, event: Event) -> None:
        event.step, event.time = self._step, time.time()
        self._write(event)

    def _write(self, event: Event) -> None:
        self._last_event, self._step = max(self._last_event, event.time), event.step
        if not isinstance(event, Phase):
            self._last_training = self._last_event
        if self._limit is not None and self._limit.reached:
            self._claim.heartbeat()
            return
        if self._claim.rank is None and isinstance(event, Updating):
            self._take(*(_rank_in_environment() or (0, 1)))
        self._claim.write(event)

    def _on_group(self, rank: int, ranks: int) -> None:
        if not self._spec.starts_ranks or self._claim.rank == (rank, ranks) or self._session is None or self._stopping:
            return
        with self._contained("a new rank"):
            if trained_before := self._claim.rank is not None:
                self._session.end(0, None)
                self._claim.leave(0)
            if trained_before or os.getpid() != self._pid:
                self._pid, self._ended, self._step = os.getpid(), self._ended and trained_before, 0
                self._paused.close()
                self._session.restart()
                if self._limit is not None:
                    self._limit.restart()
            self._take(rank, ranks)

    def _take(self, rank: int, ranks: int) -> None:
        self._claim.take(rank, ranks)
        if ranks > 1:
            os.environ[_TAKEN] = f"{rank}/{ranks}"
        self._restart_watchdog()

    def _restart_watchdog(self) -> None:
        if self._watchdog is not None:
            self._watchdog.stop()
        if (folder := self._claim.folder) is not None and not self._ended:
            path = partial(self._idle_path, folder)
            self._watchdog = Watchdog(
                path, lambda: self._last_event, self._collective, self._spec.supervisor, self._write_arrived
            )
        self._let_run_ahead()

    def _let_run_ahead(self) -> None:
        """Not before the process has a rank's journal: the event that claims one must come on the training's thread."""
        if self._session is not None:
            self._session.observer.recorder.runs_ahead = self._claim.rank is not None and not self._ended

    def _write_arrived(self) -> None:
        if (session := self._session) is not None and session.observer.recorder.runs_ahead:
            session.observer.recorder.write_arrived()

    def _idle_path(self, folder: RankFolder, seconds: float) -> Path:
        """Most pauses are part of a step, and nobody reads their records unless the rank dies in one."""
        at_limit = self._limit is not None and self._limit.reached
        spool = None if at_limit or seconds > self._spec.idle_seconds else self._claim.spool()
        return folder.idle if spool is None else idle_beside(spool)

    def _collective(self) -> Collective | None:
        return self._session.latest_collective() if self._session else None

    def _forked(self) -> None:
        """The child is most likely a data loader, unless it goes on to make a process group."""
        self._ended = True
        self._claim.forget()
        if self._session is not None:
            self._paused.enter_context(self._session.paused())

    @contextmanager
    def _contained(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if from_signal_handler(error):
                raise
            traceback.print_exc()
            reason = f"the rig's hook failed: {type(error).__name__}: {error}"
            self._record(Unchecked(family="run", what=what, reason=reason, rig_failed=True))


def _rank_in_environment() -> tuple[int, int] | None:
    rank, ranks = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
    if os.environ.get(_TAKEN) == f"{rank}/{ranks}":  # a rank's own child processes inherit its variables
        return None
    return (int(rank), int(ranks)) if rank.isdecimal() and ranks.isdecimal() and int(rank) < int(ranks) else None


def _outline(error: BaseException) -> Raised:
    """Describe an exception that was raised before torch was imported."""
    frames = traceback.extract_tb(error.__traceback__)
    where = f"{Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else None
    return Raised(type=type(error).__name__, message=printable(str(error)), where=where)
