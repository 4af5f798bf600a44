"""The processes of a watched script, each as a supervisor wants to see it."""

import contextlib
import re
import signal
import sys
from collections.abc import Mapping, Sequence

import psutil

from rig.launch.supervisor import Process
from rig.launch.watch.keeper import Kept
from rig.launch.watch.relay import Relay
from rig.rank.script.order import Order
from rig.rank.watchdog import is_running
from rig.store.folder import RankFolder, read_shared

_FATAL = {b"Segmentation fault": signal.SIGSEGV, b"Aborted": signal.SIGABRT, b"Bus error": signal.SIGBUS}


class Script:
    """`python TARGET`, with this process's streams and terminal."""

    def __init__(
        self, target: Sequence[str], environment: Mapping[str, str], order: Order, folder: RankFolder, relay: Relay
    ) -> None:
        self._folder, self._relay, self._waits = folder, relay, order.rank is not None
        with contextlib.suppress(OSError):  # the script meets the same error, and reports it
            folder.path.mkdir(parents=True, exist_ok=True)
        self._child = Kept([sys.executable, *target], {**environment, **order.variables(environment)}, order.listener)
        self.pid = self._child.pid
        relay.add_script(self._child, folder)

    def poll(self) -> int | None:
        """However an interrupted script leaves, it counts as killed."""
        if (status := self._child.poll()) is None or not self._relay.arrived:
            return status
        self._relay.mark_left(self._folder)
        return None if self._waits and not self._relay.all_have_left() else -self._relay.arrived[0]

    def send_signal(self, number: int, /) -> None:
        self._waits = self._waits and number != signal.SIGKILL
        self._child.send_signal(number)


class Descendant:
    """A rank that the script started itself. `first` is the script's first process, which may be this one."""

    def __init__(self, folder: RankFolder, pid: int, first: Process) -> None:
        self._folder, self.pid, self._first = folder, pid, first
        self._process = None
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process = psutil.Process(pid)  # it refuses to signal a later process with this id

    def poll(self) -> int | None:
        is_first = self.pid == self._first.pid
        status = self._first.poll() if is_first else None if is_running(self.pid) else -signal.SIGKILL
        if said := read_shared(self._folder.status):
            return int(said)
        if status is None or is_first:
            return status
        fatal = re.search(rb"Fatal Python error: (.*)", read_shared(self._folder.stack))
        return -_FATAL.get(fatal[1], signal.SIGILL) if fatal else status

    def send_signal(self, number: int, /) -> None:
        if self._process is not None and self.pid != self._first.pid:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._process.send_signal(number)
