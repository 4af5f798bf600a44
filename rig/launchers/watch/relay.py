"""Passes signals on to a script, which may want to save a checkpoint before it ends."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterator

from rig.checks.whereabouts import read_idle
from rig.journal.folder import RankFolder
from rig.launchers import interrupts

_STUCK_SECONDS = 2.0
_QUIET_SECONDS = 5.0


class Relay:
    def __init__(self, arrived: list[int], others: list[int]) -> None:
        self.arrived, self._others = arrived, others
        self.folders: list[RankFolder] = []  # of all ranks, on any node
        self._since: float | None = None
        self._told = False

    def signals(self) -> list[list[int]]:
        """Lists that only grow. A terminal sends its Ctrl-C to the script as well."""
        return [[each for each in self.arrived if each != signal.SIGINT or not _has_terminal()], self._others]

    def all_have_left(self) -> bool:
        return not self._remaining()

    def gives_up(self) -> bool:
        """After a second Ctrl-C, or if every rank is inside a collective, where Python handles no signal."""
        if not self.arrived:
            return False
        self._since = self._since or time.monotonic()
        waited = time.monotonic() - self._since
        if waited > _QUIET_SECONDS and not self._told:
            self._told = True
            print("rig: waiting for the script to end. Ctrl-C ends it now.", file=sys.stderr, flush=True)
        if self.arrived[1:].count(signal.SIGINT):
            return True
        idle = map(read_idle, remaining := self._remaining() if waited > _STUCK_SECONDS else [])
        return bool(remaining) and all(each and each.collective and each.collective.pending for each in idle)

    def _remaining(self) -> list[RankFolder]:
        return [folder for folder in self.folders if not (folder.left.exists() or folder.ending.exists())]


@contextlib.contextmanager
def relaying() -> Iterator[Relay]:
    """Slurm announces a pre-emption by SIGUSR1 or SIGUSR2, which is the script's business alone."""
    others: list[int] = []
    with interrupts.held_back() as arrived, contextlib.ExitStack() as stack:
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            stack.callback(signal.signal, number, signal.signal(number, lambda received, _: others.append(received)))
        yield Relay(arrived, others)


def _has_terminal() -> bool:
    for descriptor in range(3):
        with contextlib.suppress(OSError):
            return os.tcgetpgrp(descriptor) == os.getpgrp()
    return False
