"""Waits for submitted cells by polling squeue."""

import time

from rig.errors import CannotStart
from rig.launch import notices
from rig.launch.progress import bar
from rig.search.slurm import jobs, reasons

_LONGEST_PAUSE_SECONDS = 15.0  # each query loads a controller that all users share
_RETRY_SECONDS = 600.0  # if the controller does not answer


def wait(submission: jobs.Submission, *, progress: bool) -> None:
    poller, total, done = Poller(submission), len(submission.tasks), 0
    with bar("cell", total, lambda: done, wanted=progress) as update:
        while done < total:
            done = len(poller.ended_cells())
            update()


class Poller:
    """A job that is held or over a limit is reported once and still waited for, since somebody may fix it."""

    def __init__(self, submission: jobs.Submission) -> None:
        self._submission, self._began = submission, time.monotonic()
        self._reported: set[str] = set()

    def ended_cells(self) -> set[int]:
        """Pauses first. The pause grows with the time already waited."""
        asked = time.monotonic()
        while True:
            time.sleep(min(_LONGEST_PAUSE_SECONDS, 0.5 + (time.monotonic() - self._began) / 20))
            try:
                states = self._submission.states()
                break
            except CannotStart:
                if time.monotonic() - asked > _RETRY_SECONDS:
                    raise
        for cell, state in states.items():
            if state and state.blocked_by and state.blocked_by not in self._reported:
                self._reported.add(state.blocked_by)
                notices.say(reasons.blocked(self._submission.tasks[cell], state.blocked_by))
        return {cell for cell, state in states.items() if jobs.has_ended(state)}
