"""Forwards signals to a script, which may want to save a checkpoint before it ends."""

import contextlib
import os
import signal
from collections.abc import Iterable, Iterator

from rig.checks.positions import read_idle
from rig.launch import interrupts, notices
from rig.launch.processes import Rank, is_suspended
from rig.launch.stopwatch import Stopwatch
from rig.launch.watch.subreaper import ScriptProcess
from rig.store.events import Idle
from rig.store.folder import RankFolder, stat_shared

_STUCK_SECONDS = 2.0
_QUIET_SECONDS = 5.0


class SignalRelay:
    def __init__(self, arrived: list[int], others: list[int]) -> None:
        self.arrived, self._others = arrived, others
        self.folders: list[RankFolder] = []  # of all ranks, on any node
        self.ranks: list[Rank] = []  # this supervisor's, with the script's first process
        self.scripts: list[ScriptProcess] = []
        self._forwarded: dict[ScriptProcess, list[int]] = {}
        self._exited: set[RankFolder] = set()
        self._stopwatch: Stopwatch | None = None
        self._told = False

    def add_script(self, script: ScriptProcess, folder: RankFolder) -> None:
        self.ranks.append(Rank(script, folder))
        self.scripts.append(script)

    def add_rank(self, rank: Rank) -> None:
        """Add a rank that a script started itself."""
        self.ranks.append(rank)
        self.folders.append(rank.folder)

    def forward(self) -> None:
        """It touches no file. A terminal sends its Ctrl-C to the script as well."""
        ending = [each for each in self.arrived if each != signal.SIGINT or not _has_terminal()]
        for script in list(self.scripts):
            counts = self._forwarded.setdefault(script, [0, 0])
            for index, numbers in enumerate((ending, list(self._others))):
                for number in numbers[counts[index] :]:
                    script.send_signal(number)
                counts[index] = len(numbers)

    def mark_exited(self, folder: RankFolder) -> None:
        if folder not in self._exited:
            self._exited.add(folder)
            with contextlib.suppress(OSError):
                folder.exited.touch()

    def must_kill(self) -> bool:
        """True after a second Ctrl-C, or if no rank can save because each is suspended or deadlocked."""
        if not self.arrived:
            return False
        self._stopwatch = self._stopwatch or Stopwatch()
        waited = self._stopwatch.read()
        if waited > _QUIET_SECONDS and not self._told:
            self._told = True
            notices.say("waiting for the script to end. Ctrl-C ends it now.")
        if self.arrived[1:].count(signal.SIGINT):
            return True
        if waited <= _STUCK_SECONDS:
            return False
        suspended = [rank for rank in self.ranks if is_suspended(rank.process)]
        for rank in suspended:
            if rank.folder not in self._exited:
                notices.say(f"{rank.folder.path.name} (process {rank.process.pid}) is suspended, and cannot save.")
                self.mark_exited(rank.folder)
        if not any(self.remaining()):
            return bool(suspended)
        return is_deadlock(map(read_idle, self.remaining()), len(self.folders))

    def remaining(self) -> Iterator[RankFolder]:
        """Each folder is read only when it is asked for, and never again once its rank has exited."""
        for each in self.folders:
            if each not in self._exited:
                if stat_shared(each.exited) or stat_shared(each.ending):
                    self._exited.add(each)
                else:
                    yield each


def is_deadlock(remaining: Iterable[Idle | None], ranks: int) -> bool:
    """Ranks that are all in one collective, or pass through many, may be gathering a checkpoint."""
    stuck = []
    for each in remaining:
        if not (each and each.collective and each.waited >= _STUCK_SECONDS):
            return False
        stuck.append(each.collective)
    kinds = {(each.name, each.number, each.group, repr(each.sizes) * (each.name == "all_reduce")) for each in stuck}
    return 0 < len(stuck) < ranks or len(kinds) > 1


@contextlib.contextmanager
def relaying() -> Iterator[SignalRelay]:
    """Slurm announces a pre-emption by SIGUSR1 or SIGUSR2, which only the script handles."""
    others: list[int] = []
    with interrupts.deferred() as arrived, contextlib.ExitStack() as stack:
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            if signal.getsignal(number) != signal.SIG_IGN:  # or else the script would not inherit that
                earlier = signal.signal(number, lambda received, _: others.append(received))
                stack.callback(signal.signal, number, earlier)
        yield SignalRelay(arrived, others)


def _has_terminal() -> bool:
    for descriptor in range(3):
        with contextlib.suppress(OSError):
            return os.tcgetpgrp(descriptor) == os.getpgrp()
    return False
