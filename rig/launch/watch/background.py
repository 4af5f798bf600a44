"""Executes a watched run on a thread, which blocks for as long as the run's file system does not answer."""

import contextlib
import os
import tempfile
import threading
from concurrent.futures import Future, wait

from msgspec.structs import replace

from rig.launch import verdicts
from rig.launch.execute import execute
from rig.launch.stopwatch import Stopwatch
from rig.launch.watch.backend import WatchBackend
from rig.report.model import Report
from rig.store.folder import RunFolder

_PROBE_SECONDS = 1.0


class BackgroundRun:
    """Judging may take minutes, so the time limit is on a probe of the folder and not on the thread."""

    def __init__(self, backend: WatchBackend) -> None:
        self._backend, self._stopwatch = backend, Stopwatch()
        self._answered: float | None = None
        self._now = 0.0
        self.result: Future[Report] = Future()

    def start(self) -> None:
        threading.Thread(target=self._execute, name="rig.watch", daemon=True).start()

    def poll(self, folder_timeout: float | None) -> Report | None:
        """The report, if there is one by now. Give `folder_timeout` once the script has ended."""
        backend, run = self._backend, self._backend.started
        if wait([self.result], backend.poll_seconds).done:
            return self.result.result()
        if run is None or folder_timeout is None:
            return None
        self._now = self._stopwatch.read()
        if self._answered is None:
            self._answered = self._now
            threading.Thread(target=self._probe, args=(run.folder,), daemon=True).start()
        if self._now - self._answered <= folder_timeout + _PROBE_SECONDS:
            return None
        message = f"The script has ended, and {run.folder.path} has not answered for {folder_timeout:g} s."
        plan = replace(run.plan, parity=False, attempt=0)  # so that the report does not read the folder
        report = verdicts.without_verdict(run.folder, plan, "run.evidence-missing", message)
        if backend.launch is None or backend.launch.local_rank == 0:
            backend.announce(report)
        return report

    def _execute(self) -> None:
        try:
            report = execute(self._backend)
        except BaseException as error:
            self.result.set_exception(error)
        else:
            self.result.set_result(report)

    def _probe(self, folder: RunFolder) -> None:
        while not wait([self.result], _PROBE_SECONDS).done:
            with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=folder.path, buffering=0) as file:
                file.write(b".")
                os.fsync(file.fileno())
            self._answered = self._now  # an error also shows that the file system responds
