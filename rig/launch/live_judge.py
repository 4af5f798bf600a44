"""Judges a run while it trains, in a process of its own, which cannot delay the supervisor's signals or heartbeats."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from multiprocessing.connection import Connection, Pipe

from rig.launch import boot, following, notices, process_tree
from rig.launch.backend import Backend
from rig.rank.script import spec
from rig.store.run import StoredRun

START_SECONDS = 30.0  # a shorter run is judged only at its end, or for `fail_fast`, and saves no state
_CRASH_SECONDS = 0.5  # for a rank that has crashed to exit by itself


class LiveJudge:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._times = backend, (now := time.monotonic(), now + START_SECONDS)
        # A program with a watched block may change these, and the block's variables would have this process watched.
        self._path, self._environment = json.dumps(sys.path, default=str), dict(os.environ)
        self._environment.pop(spec.VARIABLE, None)
        self._cwd = ""
        with contextlib.suppress(OSError):
            self._cwd = os.getcwd()  # noqa: PTH109
        self._attempt: int | None = None
        self._failed_at: float | None = None
        self._connection: Connection | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._thread: threading.Thread | None = None
        self._runs: list[StoredRun] = []
        self._closed = False

    def must_stop(self, run: StoredRun) -> bool:
        """Whether it has found an error, under `fail_fast`. Call it at each poll."""
        now = time.monotonic()
        if run.plan.ranks and run.plan.attempt != self._attempt:
            self._attempt = run.plan.attempt
            self._runs.append(run)
            if self._connection is not None:
                with contextlib.suppress(OSError):
                    self._connection.send([run])
        try:
            if self._runs and not self._closed and (self._backend.fail_fast or now > self._times[1]):
                self._listen(now)
        except (EOFError, OSError):
            self.close()
            notices.say("the process that judges the run as it trains has ended. The run is judged at its end.")
        return self._backend.fail_fast and self._failed_at is not None and now - self._failed_at > _CRASH_SECONDS

    def close(self) -> None:
        """What it has saved stays. It may be called twice."""
        self._closed = True
        self._end_process()
        if self._thread is not None:
            self._thread.join()

    def _listen(self, now: float) -> None:
        connection = self._connection or self._start_process()
        while connection.poll():
            if connection.recv() == following.ERROR:
                self._failed_at = self._failed_at or now
            else:  # checks that only this process has, such as those of `__main__`
                self._end_process()
                connection = self._start_thread()

    def _start_process(self) -> Connection:
        ours, theirs = Pipe()
        self._connection = ours
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", boot.__file__, str(theirs.fileno()), self._path, following.__name__],
                pass_fds=[theirs.fileno()],
                env=self._environment,
                cwd=self._cwd or None,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                process_group=0,  # a signal to the job is for the supervisor
            )
        ours.send((list(self._backend.check_modules), self._backend.checks.own, *self._times))
        ours.send(self._runs)
        return ours

    def _start_thread(self) -> Connection:
        ours, theirs = Pipe()
        arguments = theirs, self._backend.checks, *self._times
        self._connection, self._thread = ours, threading.Thread(target=following.follow, args=arguments, daemon=True)
        self._thread.start()
        ours.send(self._runs)
        return ours

    def _end_process(self) -> None:
        if self._connection is not None:
            with contextlib.suppress(OSError):  # a fork of this process may have a copy of the socket
                self._connection.send(None)
            self._connection.close()
        if self._process is not None:
            self._process.send_signal(signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(process_tree.KILL_SECONDS)
        self._connection = self._process = None
