"""`--max-steps` inside a rank: ends its journal after that many steps, and pauses it for the supervisor to kill."""

import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FrameType

from rig.checks.positions import read_idle
from rig.rank.script.journal_claim import JournalClaim
from rig.store.folder import RankFolder, read_shared, stat_shared, write_atomically
from rig.store.reader import has_finished

_POLL_SECONDS = 0.1
_STALE_SECONDS = 0.5  # for a peer to remove an idle record that is no longer true
_SILENT_SECONDS = 3.0  # after which a peer may be waiting in something that torch does not record, such as a store
_WAITING_FILES = ("/threading.py", "/queue.py", "/selectors.py", "/concurrent/futures/thread.py")
_SAVING_FILES = ("/subprocess.py", "/torch/distributed/checkpoint/")  # a wait inside these is for a part of a save


class StepLimit:
    """A rank that has its steps waits for the others. If one needs it, as in Join, it trains on until all have theirs.

    It pauses only where it is about to train or to synchronise, and so not in the middle of saving a checkpoint.
    """

    def __init__(self, max_steps: int, claim: JournalClaim, end_journal: Callable[[bool], bool]) -> None:
        """`end_journal` is told whether to read the final weights, and returns False if the journal had ended."""
        self._max_steps, self._claim, self._end_journal = max_steps, claim, end_journal
        self.reached = False
        self._missed = 0  # steps that other ranks made without this one
        self._synchronisations = 0
        self._last_look = 0.0

    def restart(self) -> None:
        self._missed = self._synchronisations = 0

    def before_training(self, steps: int) -> None:
        if self.reached:
            if time.monotonic() - self._last_look > _POLL_SECONDS:
                self._pause_if_all_are_done()
        elif steps + self._missed >= self._max_steps:
            self._reach(final_weights=True)

    def before_synchronising(self, steps: int) -> None:
        self.before_training(steps)
        self._synchronisations += 1
        if not self.reached and (folder := self._claim.folder) is not None:
            with contextlib.suppress(OSError):
                write_atomically(folder.steps(self._synchronisations), str(steps + self._missed).encode())

    def after_synchronising(self, steps: int) -> None:
        """The ranks go on from the highest count, as the checks do, so that all reach the limit at the same step."""
        if self.reached:
            self._wait_for_peers()
            return
        counts = {folder: read_shared(folder.steps(self._synchronisations)) for folder in self._claim.launch}
        if any(not count and stat_shared(folder.reached) for folder, count in counts.items()):
            self._reach(final_weights=False)  # this rank has just got weights from after the limit
        else:
            self._missed = max([steps + self._missed, *(int(count) for count in counts.values() if count)]) - steps

    def _reach(self, final_weights: bool) -> None:
        if self._claim.folder is None or not self._end_journal(final_weights):
            return
        self.reached = True
        self._claim.flush()
        _flush_output()
        _touch(self._claim.folder.reached)
        self._claim.announce_limit()
        self._wait_for_peers()

    def _wait_for_peers(self) -> None:
        started = time.monotonic()
        while peers := self._pause_if_all_are_done():
            if time.monotonic() - started > _STALE_SECONDS and any(map(_cannot_go_on_alone, peers)):
                return
            time.sleep(_POLL_SECONDS)

    def _pause_if_all_are_done(self) -> list[RankFolder]:
        """Otherwise return the ranks that do not have their steps yet."""
        self._last_look, own = time.monotonic(), self._claim.folder
        if (peers := [each for each in self._claim.launch if not has_its_steps(each)]) or own is None:
            return peers
        _flush_output()
        while _has_busy_thread():
            time.sleep(_POLL_SECONDS)
        _touch(own.paused)
        while True:
            time.sleep(_POLL_SECONDS)


def has_its_steps(folder: RankFolder) -> bool:
    """Whether the rank has reached the limit, or the end of the script."""
    return stat_shared(folder.reached) is not None or has_finished(folder.journal)


def _cannot_go_on_alone(peer: RankFolder) -> bool:
    if (idle := read_idle(peer)) is None:
        return stat_shared(peer.ending) is not None
    return bool(idle.collective and idle.collective.pending) or idle.seconds > _SILENT_SECONDS


def _has_busy_thread() -> bool:
    """A thread may be writing a checkpoint, as with `async_save`. Python would not wait for a daemon either."""
    frames, own = sys._current_frames(), threading.current_thread()
    others = (frames.get(each.ident or 0) for each in threading.enumerate() if not each.daemon and each is not own)
    return any(frame is not None and not _is_idle(frame) for frame in others)


def _is_idle(frame: FrameType) -> bool:
    """If a thread's innermost frame is `run`, its target is a native function, which has no frame."""
    waits = frame.f_code.co_filename.endswith(_WAITING_FILES) and frame.f_code.co_name != "run"
    files = (each.f_code.co_filename for each, _ in traceback.walk_stack(frame))
    return waits and not any(part in file for file in files for part in _SAVING_FILES)


def _flush_output() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError, ValueError, AttributeError):  # the script may have closed or replaced it
            stream.flush()


def _touch(path: Path) -> None:
    with contextlib.suppress(OSError):  # without the file, the supervisor stops the ranks later
        path.touch()
