"""Judges a run in progress: for --fail-fast, and to report a stall when there is no --timeout."""

import threading
from collections.abc import Callable

from rig.checks import evaluation, judge
from rig.checks.registry import Checks
from rig.launch import notices
from rig.launch.stalls import StallDetector
from rig.launch.supervisors.base import GRACE_SECONDS
from rig.launch.watch.request import Request
from rig.store.reader import has_finished
from rig.store.run import StoredRun
from rig.text import printable

_POLL_SECONDS = 0.25


class LiveJudge:
    """It judges on threads: that can take minutes, in which signals must be forwarded, and a failure ends no job."""

    def __init__(self, request: Request, checks: Checks, heartbeats: Callable[[], int]) -> None:
        self._request, self._checks, self._heartbeats = request, checks, heartbeats
        self._attempt: int | None = None
        self._failed, self._closed = threading.Event(), threading.Event()

    def has_error(self, run: StoredRun) -> bool:
        """Whether an error has been found. The first call for an attempt starts the threads."""
        if run.plan.ranks and run.plan.attempt != self._attempt:
            self._attempt = run.plan.attempt
            if self._request.fail_fast:
                threading.Thread(target=self._find_error, args=(run,), daemon=True).start()
            if self._request.timeout is None:
                threading.Thread(target=self._report_stalls, args=(run,), daemon=True).start()
        return self._failed.is_set()

    def close(self) -> None:
        self._closed.set()

    def _find_error(self, run: StoredRun) -> None:
        # The wait lets a rank that has crashed exit by itself.
        if evaluation.finds_error(run, self._checks, self._closed) and not self._closed.wait(GRACE_SECONDS / 2):
            self._failed.set()

    def _report_stalls(self, run: StoredRun) -> None:
        detector, ranks, reported = StallDetector(self._heartbeats), run.ranks(), False
        while not self._closed.wait(_POLL_SECONDS) and run.plan.attempt == self._attempt:
            # The margin lets each rank's idle.json cover the whole of `warn_after`.
            stalled = detector.idle_seconds(ranks) > self._request.warn_after * 1.1 + 1
            if stalled and not reported:
                if all(has_finished(each.journal) for each in ranks):  # the script that started them has other work
                    return
                stalls = (each.message for each in judge.judge(run).findings if each.code == "run.stall")
                self._say(
                    f"{next(stalls, 'No rank has a new event.')}\nThe job goes on. With --timeout, a stall ends it."
                )
            elif reported and not stalled:
                self._say("the stall has passed.")
            reported = stalled

    def _say(self, message: str) -> None:
        if not self._closed.is_set():
            notices.say(printable(message))
