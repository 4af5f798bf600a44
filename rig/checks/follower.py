"""Judges a run while its ranks are still writing."""

import contextlib
import math
import time
from collections.abc import Iterator

from rig.checks import judge, policy, saved
from rig.checks.registry import Checks
from rig.checks.state import CannotStore
from rig.report.model import Report
from rig.store.folder import encode, write_atomically
from rig.store.packer import Kept
from rig.store.run import StoredRun


class Follower:
    """It goes on from the state that an earlier one saved, and `judge` goes on from the state that this one saves."""

    def __init__(self, run: StoredRun, checks: Checks) -> None:
        self._run, self._checks, self._unsaved = run, checks, saved.unsaved_values(checks)
        self._evaluation = saved.resume(run, checks)
        self._journals = run.journals()
        self._advancing: Iterator[None] | None = None  # to begin anew can take longer than a turn
        self._kept = Kept(segments={})
        self._saved_step = self.step
        self.cannot_save: str | None = None
        """Why the state of a user's check cannot be saved. The verdict then needs all of the journals."""

    @property
    def step(self) -> int:
        """The latest that has been judged; -1 before the first."""
        return self._evaluation.progress.last

    @property
    def has_error(self) -> bool:
        plan, codes = self._run.plan, self._checks.codes
        return any(policy.level(plan, raw, codes[raw.code]) == "error" for raw in self._evaluation.found.values())

    def advance(self, seconds: float = math.inf) -> bool:
        """Judge the steps that all ranks have completed, and begin none after `seconds`. True if more may wait."""
        deadline = time.monotonic() + seconds
        advancing, self._advancing = self._advancing or self._evaluation.advance(self._journals, live=True), None
        if any(time.monotonic() > deadline for _ in advancing):
            self._advancing = advancing
        return self._advancing is not None

    def report(self) -> Report:
        """On the steps so far. It has no verdict unless there is an error."""
        return judge.so_far(self._evaluation, self._checks)

    def save(self) -> None:
        """Atomically. It may raise `OSError`."""
        if self.step > self._saved_step and self.cannot_save is None:
            try:
                if changed := saved.unsaved_values(self._checks).items() ^ self._unsaved.items():
                    raise CannotStore(f"it changes {min(changed)[0]}, which is not an attribute of its instance")
                saved.save(self._evaluation, self._checks)
                self._saved_step = self.step
            except CannotStore as error:
                self.cannot_save = str(error)

    def keep_segments(self) -> None:
        """Tell the packers which segments they must not delete."""
        if (kept := Kept(segments=self._evaluation.segments_to_keep())) != self._kept:
            with contextlib.suppress(OSError):  # the next call tries again
                write_atomically(self._run.rank(0).kept, encode(kept))
                self._kept = kept
