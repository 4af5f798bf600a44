"""Waits for a supervisor's thread, which blocks for as long as the run's file system does not answer."""

import contextlib
import os
import tempfile
import threading
import time
from concurrent.futures import Future, wait

from msgspec.structs import replace

from rig.launch import verdicts
from rig.launch.stopwatch import Stopwatch
from rig.report.model import Report
from rig.store.folder import RunFolder
from rig.store.records import Plan

PATIENCE_SECONDS = 30.0
# When one process of a launch exits with an error, torchrun and srun may end the others, which may still be working.
LAUNCH_PATIENCE_SECONDS = 600.0
_PROBE_SECONDS = 1.0
_POLL_SECONDS = 0.05


class Waiting:
    """Judging may take minutes, so the time limit is on a probe of the folder and not on the supervisor."""

    def __init__(self, verdict: Future[Report]) -> None:
        self._verdict, self._stopwatch = verdict, Stopwatch()
        self._answered: float | None = None
        self._now = 0.0

    def is_over(self) -> bool:
        return bool(wait([self._verdict], _POLL_SECONDS).done)

    def give_up(self, folder: RunFolder, plan: Plan, patience: float) -> Report | None:
        """Call it repeatedly once the script has ended. The report, if the folder is silent for `patience` seconds."""
        self._now = self._stopwatch.read()
        if self._answered is None:
            self._answered = self._now
            threading.Thread(target=self._probe, args=(folder,), daemon=True).start()
        if self._now - self._answered <= patience + _PROBE_SECONDS:
            return None
        message = f"The script has ended, and {folder.path} has not answered for {patience:g} s."
        return verdicts.without_verdict(folder, replace(plan, parity=False, attempt=0), "run.evidence-missing", message)

    def _probe(self, folder: RunFolder) -> None:
        while True:
            time.sleep(_PROBE_SECONDS)
            if self._verdict.done():
                return
            with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=folder.path, buffering=0) as file:
                file.write(b".")
                os.fsync(file.fileno())
            self._answered = self._now  # an error is an answer too
