"""Supervises a script that is itself the only rank, or starts its own ranks, as `mp.spawn` and Lightning do."""

import contextlib
import re
import signal
import time
from collections.abc import Callable
from dataclasses import replace

import psutil
from msgspec import structs

from rig.launch.backend import Backend
from rig.launch.processes import Process, Rank
from rig.launch.supervisors.local import LocalSupervisor
from rig.rank.watchdog import is_running
from rig.store.folder import RankFolder, encode, read_shared, write_atomically
from rig.store.records import Plan
from rig.store.run import StoredRun

_LOOK_SECONDS = 10.0  # for a rank whose notice did not arrive
_FATAL = {b"Segmentation fault": signal.SIGSEGV, b"Aborted": signal.SIGABRT, b"Bus error": signal.SIGBUS}


class ScriptSupervisor(LocalSupervisor):
    """Each launch of ranks is an attempt. `run` and the stored plan describe the latest."""

    def __init__(self, run: StoredRun, backend: Backend) -> None:
        super().__init__(run, backend)
        self._script, self._next_attempt = run.folder.script(run.plan.attempt), run.plan.attempt
        self._folders = [self._script]
        self._unstarted: dict[RankFolder, int] = {}
        self._problem = ""
        self._seen: object = None

    def supervise(self) -> None:
        super().supervise()
        if not self.run.plan.ranks:  # the script was its own rank
            try:
                self._script.path.rename(self.run.rank(0).path)
            except OSError as error:
                self._problem = error.strerror or str(error)
            self._store(structs.replace(self.run.plan, ranks=1, world_size=1))

    def poll(self) -> None:
        super().poll()
        state = self._backend.changes(), len(self.running), time.monotonic() // _LOOK_SECONDS
        if state != self._seen or not self.running:
            self._seen = state
            self._find_ranks()

    def has_failure(self) -> bool:
        """While the script runs, it decides what happens to the peers of a failed rank."""
        return bool(self.ranks[0].ending and self.ranks[0].ending.status)

    def settle(self) -> str:
        if problem := super().settle() or self._problem:
            # A whole launch may be missing. Without this record, `rig report` cannot pass the other launches either.
            with contextlib.suppress(OSError):
                self._script.ending.unlink()
        return problem

    def _find_ranks(self) -> None:
        while launch := self.run.launch(self._next_attempt):
            self._next_attempt += 1
            self._unstarted |= {folder: rank for rank, folder in enumerate(launch.ranks())}
            self._store(launch.plan)
        for folder in list(self._unstarted):
            if pid := read_shared(folder.process):
                self._folders.append(folder)
                self._spool.add(folder, self._unstarted.pop(folder))
                process = _Descendant(folder, int(pid), self.ranks[0].process, self._backend.changes)
                self.ranks.append(Rank(process, folder))
                self._backend.on_rank(self.ranks[-1])

    def _rank_folders(self) -> list[RankFolder]:
        """Of all launches, since a script may run several at once."""
        return [folder for folder in (*self._folders, *self._unstarted) if folder != self._script]

    def _store(self, plan: Plan) -> None:
        self.run = replace(self.run, plan=plan)
        try:
            write_atomically(self.run.folder.plan, encode(plan))
        except OSError as error:  # on a full disk, the ranks must still be supervised and judged
            self._problem = error.strerror or str(error)


class _Descendant:
    """A rank that the script started. `first` is the script's first process, which may be this one."""

    def __init__(self, folder: RankFolder, pid: int, first: Process, changes: Callable[[], int]) -> None:
        self._folder, self.pid, self._first = folder, pid, first
        self._changes, self._seen = changes, -1
        self._process = None
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process = psutil.Process(pid)  # psutil does not signal a later process with this id

    def poll(self) -> int | None:
        is_first = self.pid == self._first.pid
        status = self._first.poll() if is_first else None if is_running(self.pid) else -signal.SIGKILL
        if status is None and self._seen == self._changes():
            return None
        self._seen = self._changes()
        if recorded := read_shared(self._folder.status):
            return int(recorded)
        if status is None or is_first:
            return status
        fatal = re.search(rb"Fatal Python error: (.*)", read_shared(self._folder.stack))
        return -_FATAL.get(fatal[1], signal.SIGILL) if fatal else status

    def send_signal(self, number: int, /) -> None:
        if self._process is not None and self.pid != self._first.pid:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._process.send_signal(number)
