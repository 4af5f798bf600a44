"""`--fail-fast` in the supervisor: decides when the ranks can be killed without leaving a checkpoint half written."""

import contextlib
import os
import re
import signal
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from rig.launch import notices, process_tree
from rig.launch.processes import POLL_SECONDS, Rank, is_suspended
from rig.launch.stopwatch import Stopwatch
from rig.rank.watchdog import is_running

_LOGS = re.compile(r"\.(log|out|err|txt|csv|tsv|jsonl|wandb|lock)$|tfevents")  # they stay open for the whole job
_ARCHIVES = (".npz", ".zip", ".h5", ".hdf5", ".keras")  # zipfile and HDF5 open what they write for reading too
_QUIET_SECONDS = 1.0  # between the files of one checkpoint
_FREEZE_SECONDS = 1.0


class WriteMonitor:
    def __init__(self, patience: float, spool: Path | None) -> None:
        self._patience, self._spool, self._stopwatch = patience, spool, Stopwatch()
        self._since: float | None = None
        self._last_write: float | None = None

    def may_stop(self, ranks: Sequence[Rank]) -> bool:
        """If it finds no write, it leaves the ranks suspended, so that none can begin one."""
        ranks = [each for each in ranks if each.process.pid != os.getpid()]  # a watched block raises an exception
        now = self._stopwatch.read()
        self._since = now if self._since is None else self._since
        files, waited = self._being_written(ranks), now - self._since
        if not files:
            is_quiet = self._last_write is None or now - self._last_write > _QUIET_SECONDS
            return ((is_quiet or waited > self._patience / 2) and self._suspend(ranks)) or waited > self._patience
        if waited > self._patience:
            notices.say(f"--fail-fast: {files[0]} is still open, and may be left half written.")
            return True
        if self._last_write is None:
            notices.say(f"--fail-fast: waiting up to {self._patience:g} s for the job to close {files[0]}.")
        self._last_write = now
        return False

    def _suspend(self, ranks: Sequence[Rank]) -> bool:
        """Unless one has begun to write meanwhile. One that does not stop may be truncating a file, to open it."""
        running = [each.process for each in ranks if is_running(each.process.pid) and not is_suspended(each.process)]
        for process in running:
            process.send_signal(signal.SIGSTOP)
        deadline = time.monotonic() + _FREEZE_SECONDS
        while not (stopped := all(map(is_suspended, running))) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        if stopped and not self._being_written(ranks):
            return True
        for process in running:
            process.send_signal(signal.SIGCONT)
        return False

    def _being_written(self, ranks: Sequence[Rank]) -> list[str]:
        """By the ranks or their child processes. The run's folder may have the script's files too, but no attempt's."""
        pids, files = [each.process.pid for each in ranks], []
        for pid in {*pids, *(each.pid for each in process_tree.descendants(pids))}:
            with contextlib.suppress(psutil.Error):
                files += [e.path for e in psutil.Process(pid).open_files() if e.fd > 2 and _is_save(e.path, e.mode)]
        own = [each.resolve() for each in {self._spool, *(rank.folder.path.parent for rank in ranks)} if each]
        return sorted(each for each in files if not any(map(Path(each).is_relative_to, own)))


def _is_save(path: str, mode: str) -> bool:
    """A database is open for reading too, and a log often for appending."""
    return not _LOGS.search(path) if mode == "w" else mode == "r+" and path.endswith(_ARCHIVES)
