"""Judges a run while it lasts: to stop it at the first error, and to report a stall that nobody asked to end."""

import sys
import threading
import time

from rig.checks import judge, policy
from rig.journal import reader
from rig.journal.folder import RunFolder
from rig.journal.records import Plan
from rig.launchers.supervisor import size_of
from rig.launchers.watch.request import Request
from rig.report.terminal import printable


class Vigil:
    """Call it about once a second. It answers whether to stop the job."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._followed: set[int] = set()
        self._failed, self._closed = threading.Event(), threading.Event()
        self._written, self._since, self._reported = -1, time.monotonic(), False

    def __call__(self, folder: RunFolder, plan: Plan) -> bool:
        if self._request.fail_fast and plan.ranks and plan.attempt not in self._followed:
            self._followed.add(plan.attempt)
            threading.Thread(target=self._follow, args=(folder, plan), daemon=True).start()
        if self._request.timeout is None and plan.ranks:
            self._report_stall(folder, plan)
        return self._failed.is_set()

    def close(self) -> None:
        self._closed.set()

    def _follow(self, folder: RunFolder, plan: Plan) -> None:
        paths = (folder.rank(plan.attempt, rank).journal for rank in range(plan.ranks))
        journals = [reader.Journal(path, plan.run_id, rank, until=self._closed) for rank, path in enumerate(paths)]
        judgement = judge.Judgement(plan, folder)
        for step in reader.steps(journals):
            judgement.see([step])
            if policy.has_error(plan, judgement.ledger.drafts):
                self._failed.set()
                return

    def _report_stall(self, folder: RunFolder, plan: Plan) -> None:
        written = sum(size_of(folder.rank(plan.attempt, rank).journal) for rank in range(plan.ranks))
        if written != self._written:
            if self._reported:
                _say("the stall has passed.")
            self._written, self._since, self._reported = written, time.monotonic(), False
        # By then, the ranks' records of what they are doing are as old as the stall must be.
        elif not self._reported and time.monotonic() - self._since > self._request.warn_after * 1.1 + 1:
            self._reported = True
            findings = judge.judge(folder, plan, plan.attempt).findings
            stall = next((each.message for each in findings if each.code == "run.stall"), "No rank has a new event.")
            _say(f"{stall}\nThe job goes on. With --timeout, a stall ends it.")


def _say(message: str) -> None:
    print(f"rig: {printable(message)}", file=sys.stderr, flush=True)
