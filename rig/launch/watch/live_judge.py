"""Judges a run while it lasts: to stop it at the first error, and to report a stall that nobody asked to end."""

import threading

from rig.checks import evaluation, judge, registry
from rig.launch import notices
from rig.launch.stopwatch import Stopwatch
from rig.launch.supervisor import size_of
from rig.launch.watch.inbox import Inbox
from rig.launch.watch.request import Request
from rig.report.terminal import printable
from rig.store import reader
from rig.store.folder import RunFolder
from rig.store.records import Plan
from rig.store.run import StoredRun

_LOOK_SECONDS = 0.25


class LiveJudge:
    """Call it about once a second. It answers whether to stop the job.

    It judges on threads: that can take minutes, in which signals must be passed on, and its failure must end no job.
    """

    def __init__(self, request: Request) -> None:
        self._request, self.inbox = request, Inbox()
        self._attempt: int | None = None
        self._failed, self._closed = threading.Event(), threading.Event()

    def __call__(self, folder: RunFolder, plan: Plan) -> bool:
        if plan.ranks and plan.attempt != self._attempt:
            self._attempt = plan.attempt
            if self._request.fail_fast:
                threading.Thread(target=self._follow, args=(folder, plan), daemon=True).start()
            if self._request.timeout is None:
                threading.Thread(target=self._report_stalls, args=(folder, plan), daemon=True).start()
        return self._failed.is_set()

    def close(self) -> None:
        self._closed.set()
        self.inbox.close()

    def _follow(self, folder: RunFolder, plan: Plan) -> None:
        if evaluation.finds_error(StoredRun(folder, plan), registry.load(), self._closed):
            self._failed.set()

    def _report_stalls(self, folder: RunFolder, plan: Plan) -> None:
        journals = [folder.rank(plan.attempt, rank).journal for rank in range(plan.ranks)]
        stopwatch, written, since, reported = Stopwatch(), -1, 0.0, False
        while not self._closed.wait(_LOOK_SECONDS) and plan.attempt == self._attempt:
            now = stopwatch.read()
            if (size := sum(map(size_of, journals)) + self.inbox.heartbeats()) != written:
                if reported:
                    self._say("the stall has passed.")
                written, since, reported = size, now, False
            # By then, the ranks' records of what they are doing are as old as the stall must be.
            elif not reported and now - since > self._request.warn_after * 1.1 + 1:
                if all(map(reader.has_finished, journals)):  # the script that started them does something else now
                    return
                reported, findings = True, judge.judge(StoredRun(folder, plan)).findings
                stalls = (each.message for each in findings if each.code == "run.stall")
                stall = next(stalls, "No rank has a new event.")
                self._say(f"{stall}\nThe job goes on. With --timeout, a stall ends it.")

    def _say(self, message: str) -> None:
        if not self._closed.is_set():
            notices.say(printable(message))
