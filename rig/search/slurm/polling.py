"""Asks Slurm again and again how a submission's cells stand."""

import sys
import time

from rig.errors import CannotStart
from rig.search.slurm import endings, jobs

_LONGEST_PAUSE_SECONDS = 15.0  # each question is load on a controller that everybody shares
_PATIENCE_SECONDS = 600.0  # with a controller that does not answer


class Poller:
    """A job that is held or over a limit is waited for too, since somebody may mend it. That is said once."""

    def __init__(self, submission: jobs.Submission) -> None:
        self._submission = submission
        self._told: set[str] = set()
        self._began = time.monotonic()

    def ended_cells(self) -> set[int]:
        """After a pause, which grows with the wait."""
        asked = time.monotonic()
        while True:
            time.sleep(min(_LONGEST_PAUSE_SECONDS, 0.5 + (time.monotonic() - self._began) / 20))
            try:
                states = self._submission.states()
                break
            except CannotStart:
                if time.monotonic() - asked > _PATIENCE_SECONDS:
                    raise
        for cell, state in states.items():
            if state and state.obstacle and state.obstacle not in self._told:
                self._told.add(state.obstacle)
                message = endings.obstacle(self._submission.tasks[cell], state.obstacle)
                print(f"rig: {message}", file=sys.stderr, flush=True)
        return {cell for cell, state in states.items() if jobs.has_ended(state)}
