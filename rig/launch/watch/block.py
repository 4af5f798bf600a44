"""`with rig.watch()`: watches a part of the running program. A thread supervises, in place of another process."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path

import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rig.errors import RunFailed
from rig.launch import outside
from rig.launch.backend import Announce
from rig.launch.outside import LaunchInfo
from rig.launch.watch import backend
from rig.launch.watch.background import BackgroundRun
from rig.launch.watch.request import Request
from rig.patching import Patches
from rig.rank import exits
from rig.rank.script.spec import ScriptSpec
from rig.rank.script.watcher import ProcessWatcher
from rig.report.model import Report
from rig.store.folder import STACK_SIGNAL, RankFolder
from rig.store.run import StoredRun

_EXIT = os._exit  # taken before the hooks replace it


class _ThisProcess:
    """It counts as ended when the block ends. SIGKILL only sets its status, since it must still store the report."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.status: int | None = None

    def poll(self) -> int | None:
        return self.status

    def send_signal(self, number: int, /) -> None:
        if number == STACK_SIGNAL and self.status is None and signal.getsignal(number) == signal.SIG_DFL:
            os.kill(self.pid, number)
        elif number == signal.SIGKILL and self.status is None:
            self.status = -number


class WatchedBlock(backend.WatchBackend):
    def __init__(self, request: Request, announce: Announce) -> None:
        super().__init__(request, _find_launch(), announce)
        self.peer_timeout = backend.FOLDER_TIMEOUT_SECONDS
        self._me, self._background = _ThisProcess(), BackgroundRun(self)
        self._spec: Future[ScriptSpec | None] = Future()
        self._attached = threading.Event()
        self.report: Report | None = None

    def start(self, run: StoredRun, rank: int, folder: RankFolder, spool: Path | None) -> _ThisProcess:
        self.started = run
        self._spec.set_result(self.spec(run, rank, spool))
        self._attached.wait()
        return self._me

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._background.result.add_done_callback(self._on_result)
        self._background.start()
        if (spec := self._spec.result()) is None:  # the rendezvous failed; training goes on unwatched
            self._await_report()
            yield
            return
        status = 1
        try:
            with Patches() as stack:
                watcher = ProcessWatcher(spec)
                stack.callback(watcher.detach)
                watcher.attach(late=True)
                self._attached.set()
                exits.install(stack, watcher.end, watcher.progress)
                if spec.starts_ranks:
                    stack.enter_context(spec.exported())
                if self._request.fail_fast:
                    stack.callback(register_optimizer_step_pre_hook(self._fail_if_stopped).remove)
                try:
                    yield
                except BaseException as error:
                    status, cause = exits.outcome(error, error.__context__)
                    watcher.end(status, cause)
                    raise
                watcher.end(status := 0, None)
        finally:
            self._attached.set()
            self._me.status = status if self._me.status is None else self._me.status
            if os.getpid() == self._me.pid:  # a forked child has no supervisor thread
                self._await_report()

    def _await_report(self) -> Report:
        while self.report is None:
            self.report = self._background.poll(backend.FOLDER_TIMEOUT_SECONDS)
        return self.report

    def _fail_if_stopped(self, *_: object) -> None:
        if self._me.status is not None:
            raise RunFailed(str(self._await_report()))

    def _on_result(self, result: Future[Report]) -> None:
        """After a stall, end the program: no exception can reach a thread that is inside a collective."""
        if not self._spec.done():
            self._spec.set_result(None)
        killed = self._me.status == -signal.SIGKILL and self._request.timeout and not result.exception()
        if killed and any(each.code == "run.stall" for each in result.result().findings):
            for stream in (sys.stdout, sys.stderr):
                with suppress(OSError, ValueError):
                    stream.flush()
            _EXIT(result.result().exit_code)


def _find_launch() -> LaunchInfo | None:
    if (launch := outside.find()) is not None or not dist.is_initialized():
        return launch
    rank, ranks = dist.get_rank(), dist.get_world_size()
    name = os.environ.get("MASTER_PORT") or str(os.getppid())
    return LaunchInfo("the program", rank, ranks, rank, ranks, name, address=os.environ.get("MASTER_ADDR", ""))
