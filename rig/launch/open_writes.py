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

_LOGS = re.compile(r"\.(log|out|err|txt|csv|tsv|jsonl|wandb)$|tfevents")  # they stay open for the whole job
_QUIET_SECONDS = 1.0  # between the files of one checkpoint
_FREEZE_SECONDS = 1.0


class WriteMonitor:
    def __init__(self, patience: float, own: Sequence[Path]) -> None:
        """`own` has the rig's folders."""
        self._patience, self._own, self._stopwatch = patience, [each.resolve() for each in own], Stopwatch()
        self._since: float | None = None
        self._last_write: float | None = None

    def may_stop(self, ranks: Sequence[Rank]) -> bool:
        """If it finds no write, it leaves the ranks suspended, so that none can begin one."""
        ranks = [each for each in ranks if each.process.pid != os.getpid()]  # a watched block raises an exception
        now = self._stopwatch.read()
        self._since = now if self._since is None else self._since
        if not (files := self._being_written(ranks)):
            is_quiet = self._last_write is None or now - self._last_write > _QUIET_SECONDS
            return (is_quiet or now - self._since > self._patience / 2) and self._suspend(ranks)
        if now - self._since > self._patience:
            notices.say(f"--fail-fast: {files[0]} is still open, and may be left half written.")
            return True
        if self._last_write is None:
            notices.say(f"--fail-fast: waiting up to {self._patience:g} s for the job to close {files[0]}.")
        self._last_write = now
        return False

    def _suspend(self, ranks: Sequence[Rank]) -> bool:
        """Unless one has begun to write meanwhile."""
        running, deadline = (
            [each for each in ranks if not is_suspended(each.process)],
            time.monotonic() + _FREEZE_SECONDS,
        )
        for rank in running:
            rank.process.send_signal(signal.SIGSTOP)
        while not all(is_suspended(each.process) for each in running) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        if not self._being_written(ranks):
            return True
        for rank in running:
            rank.process.send_signal(signal.SIGCONT)
        return False

    def _being_written(self, ranks: Sequence[Rank]) -> list[str]:
        """By the ranks or their child processes. A database is open for reading too, and a log often for appending."""
        pids, files = [each.process.pid for each in ranks], []
        for pid in {*pids, *(each.pid for each in process_tree.descendants(pids))}:
            with contextlib.suppress(psutil.Error):
                files += [each.path for each in psutil.Process(pid).open_files() if each.mode == "w" and each.fd > 2]
        return sorted(e for e in files if not _LOGS.search(e) and not any(map(Path(e).is_relative_to, self._own)))
