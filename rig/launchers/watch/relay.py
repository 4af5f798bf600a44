"""Passes signals on to a script, which may want to save a checkpoint before it ends."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator, Sequence

from rig.checks.whereabouts import read_idle
from rig.journal.events import Idle
from rig.journal.folder import RankFolder
from rig.launchers import interrupts
from rig.launchers.stopwatch import Stopwatch

_STUCK_SECONDS = 2.0
_QUIET_SECONDS = 5.0


class Relay:
    def __init__(self, arrived: list[int], others: list[int]) -> None:
        self.arrived, self._others = arrived, others
        self.folders: list[RankFolder] = []  # of all ranks, on any node
        self._stopwatch: Stopwatch | None = None
        self._told = False

    def signals(self) -> list[list[int]]:
        """Lists that only grow. A terminal sends its Ctrl-C to the script as well."""
        return [[each for each in self.arrived if each != signal.SIGINT or not _has_terminal()], self._others]

    def all_have_left(self) -> bool:
        return not self._remaining()

    def gives_up(self) -> bool:
        """After a second Ctrl-C, or if the ranks wait for each other in collectives, where Python handles no signal."""
        if not self.arrived:
            return False
        self._stopwatch = self._stopwatch or Stopwatch()
        waited = self._stopwatch.read()
        if waited > _QUIET_SECONDS and not self._told:
            self._told = True
            print("rig: waiting for the script to end. Ctrl-C ends it now.", file=sys.stderr, flush=True)
        if self.arrived[1:].count(signal.SIGINT):
            return True
        remaining = self._remaining() if waited > _STUCK_SECONDS else []
        return is_deadlock([read_idle(folder) for folder in remaining], len(self.folders))

    def _remaining(self) -> list[RankFolder]:
        return [folder for folder in self.folders if not (folder.left.exists() or folder.ending.exists())]


def is_deadlock(remaining: Sequence[Idle | None], ranks: int) -> bool:
    """Ranks that are all in one collective, or pass through many, may be gathering a checkpoint."""
    stuck = [each.collective for each in remaining if each and each.collective and each.waited >= _STUCK_SECONDS]
    if not stuck or len(stuck) < len(remaining):
        return False
    kinds = {(each.name, each.number, each.group, repr(each.sizes) * (each.name == "all_reduce")) for each in stuck}
    return len(stuck) < ranks or len(kinds) > 1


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
