"""The process that a `LiveJudge` starts. It judges what is new, saves its state, and writes the run's page."""

import contextlib
import gc
import os
import signal
import time
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection

from rig.checks import registry
from rig.checks.follower import Follower
from rig.checks.registry import Checks
from rig.errors import UsageError
from rig.launch import notices, pages
from rig.launch.spool import period
from rig.store.folder import encode, write_atomically
from rig.store.run import StoredRun

ERROR, UNLOADABLE = "error", "unloadable"
_SENT_TO_WHOLE_JOBS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_NICENESS = 5  # at 19 it would starve beside ranks that use every core, and steps would be deleted unjudged
_SECONDS_FOR_A_RANK, _LONGEST_SECONDS = 2.0, 60.0
_SAVE_SECONDS = 15.0
_SAVING_SHARE = 0.1
_TURN_SECONDS = 1.0
_NEW_OBJECTS = 100_000


def collect_garbage_rarely() -> None:
    """The checks' state is millions of objects for a large job, and Python's default would scan it again and again.

    Saving leaves reference cycles, so the process must then collect by itself.
    """
    gc.set_threshold(_NEW_OBJECTS)


def serve(descriptor: int) -> None:
    collect_garbage_rarely()
    for number in _SENT_TO_WHOLE_JOBS:
        signal.signal(number, signal.SIG_IGN)
    os.nice(_NICENESS)
    with contextlib.suppress(EOFError, ConnectionError):
        modules, families, started, saves_from = (connection := Connection(descriptor)).recv()
        with contextlib.suppress(UsageError):
            if list((checks := registry.load(modules)).own) == list(families):
                follow(connection, checks, started, saves_from, after_saving=gc.collect)
                return
        connection.send(UNLOADABLE)
        while connection.recv():  # if this process ended first, the message would be lost
            pass


def follow(
    connection: Connection,
    checks: Checks,
    started: float,
    saves_from: float,
    after_saving: Callable[[], object] = lambda: None,
) -> None:
    """It receives lists of attempts to follow, and then None. It sends `ERROR` once there is one.

    The times are those of `time.monotonic`.
    """
    attempts: list[_Attempt] = []
    pause, told = 0.0, False
    with connection, contextlib.suppress(EOFError, ConnectionError):
        while True:
            if connection.poll(pause if attempts else None):
                if (runs := connection.recv()) is None:
                    return
                attempts += [_Attempt(run, checks, saves_from, after_saving) for run in runs]
            # A script may run several launches at once.
            ended = [each for each in attempts[:-1] if each.has_ended()]
            behind = [each for each in attempts if each.advance(is_latest=each is attempts[-1])]
            if not told and (told := any(each.follower.has_error for each in attempts)):
                connection.send(ERROR)
            attempts = [each for each in attempts if each in behind or each not in ended]
            steady = min(_LONGEST_SECONDS, _SECONDS_FOR_A_RANK * sum(each.run.plan.ranks for each in attempts))
            pause = 0.0 if behind else period(time.monotonic() - started, steady)


class _Attempt:
    def __init__(self, run: StoredRun, checks: Checks, saves_from: float, after_saving: Callable[[], object]) -> None:
        self.run, self.follower = run, Follower(run, checks)
        self._due, self._warned, self._after_saving = saves_from, False, after_saving

    def has_ended(self) -> bool:
        return all(each.ending.exists() for each in self.run.ranks())

    def advance(self, is_latest: bool) -> bool:
        """Whether more is waiting."""
        behind = self.follower.advance(_TURN_SECONDS)
        self.follower.keep_segments()
        if (started := time.monotonic()) >= self._due or not (is_latest or behind):
            with contextlib.suppress(OSError):  # on a full disk, it goes on judging
                self.follower.save()
            if self.follower.cannot_save and not self._warned:
                self._warned = True
                consequence = "Once the oldest steps have been deleted, the run cannot pass."
                notices.say(f"a check's state cannot be saved: {self.follower.cannot_save}. {consequence}")
            if is_latest:
                self._publish()
            self._after_saving()
            self._due = started + max(_SAVE_SECONDS, (time.monotonic() - started) / _SAVING_SHARE)
        return behind

    def _publish(self) -> None:
        folder, plan, report = self.run.folder, self.run.plan, replace(self.follower.report(), running=True)
        pages.write(folder, report)
        if plan.own_checks:
            with contextlib.suppress(OSError):
                write_atomically(folder.report_so_far(plan.attempt), encode(report))
