"""`rig watch`: runs a script in child processes."""

import contextlib
import os
import signal
import socket
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from rig.errors import Interrupted, UsageError
from rig.launch import notices, outside, process_tree
from rig.launch.backend import Announce
from rig.launch.outside import LaunchInfo
from rig.launch.processes import Rank
from rig.launch.watch import backend, parity, variables
from rig.launch.watch.background import BackgroundRun
from rig.launch.watch.extra_runs import INTERRUPTED, find_protection
from rig.launch.watch.request import Request
from rig.launch.watch.signals import SignalRelay, relaying
from rig.launch.watch.subreaper import ScriptProcess
from rig.rank.watchdog import is_running
from rig.report.model import Report
from rig.store.folder import RankFolder, encode, read_shared, stat_shared, write_atomically
from rig.store.run import StoredRun

# When one process of a launch exits with an error, torchrun and srun may kill the others, which may still be working.
_PEER_TIMEOUT_SECONDS = 600.0


def run(request: Request, announce: Announce) -> Report:
    """A thread supervises. This one touches no file, so it forwards signals even while a mount is stalled."""
    launch = outside.find()
    if launch is not None and request.nproc_per_node is not None:
        raise UsageError(f"--nproc-per-node starts ranks, and {launch.launcher} has already. Drop one of the two.")
    process_tree.adopt_orphans()
    with relaying() as relay:
        background = BackgroundRun(own := _CommandBackend(request, launch, announce, relay))
        background.start()
        while (report := background.poll(own.folder_timeout())) is None:
            relay.forward()
    killed_or_failed = any(each.poll() != 0 for each in relay.scripts)
    if (request.limit and killed_or_failed) or (
        report.checks["run"].status != "passed" and (relay.arrived or killed_or_failed)
    ):
        process_tree.end_children()
    else:
        for script in relay.scripts:
            script.release()
    return report


class _CommandBackend(backend.WatchBackend):
    peer_timeout = _PEER_TIMEOUT_SECONDS

    def __init__(self, request: Request, launch: LaunchInfo | None, announce: Announce, relay: SignalRelay) -> None:
        self._protection = find_protection(request) if request.parity else None
        super().__init__(request, launch, announce)
        self._relay, self._port = relay, 0
        self.shared_settings = (
            f"--every {request.every}\n--parity {request.parity}\n--virtual-gpus {request.virtual_gpus}"
            f"\n--max-steps {request.limit}\n--light {request.light}"
        )

    def start(self, run: StoredRun, rank: int, folder: RankFolder, spool: Path | None) -> "_Script":
        if self._request.parity:
            self._await_parity(run, rank)
        self._relay.folders = run.ranks()
        environment, listener = self._variables(run, rank)
        # torchrun makes its ranks' output unbuffered.
        unbuffered = self._request.nproc_per_node or getattr(sys.stdout, "write_through", False)
        command = [sys.executable, *(["-u"] if unbuffered else []), *self._request.target]
        with contextlib.suppress(OSError):  # the script gets the same error, and reports it
            folder.path.mkdir(parents=True, exist_ok=True)
        with listener or contextlib.nullcontext():
            spec = self.spec(run, rank, spool, listener.fileno() if listener else None)
            process = ScriptProcess(command, {**environment, **spec.variables(environment)}, spec.listener)
        self._relay.add_script(process, folder)
        if self.launch or rank + 1 >= run.plan.ranks:
            self.started = run
        return _Script(process, folder, self._relay, waits=not spec.starts_ranks)

    def on_rank(self, rank: Rank) -> None:
        self._relay.add_rank(rank)

    def is_interrupted(self) -> bool:
        return self._relay.must_kill()

    def folder_timeout(self) -> float | None:
        """How long to wait for the run's folder. None while a script runs."""
        relay = self._relay
        if self.started is None or any(is_running(rank.process.pid) for rank in relay.ranks):
            return None
        peers_may_work = self.launch is not None and not relay.arrived and relay.scripts[-1].poll() == 0
        return _PEER_TIMEOUT_SECONDS if peers_may_work else backend.FOLDER_TIMEOUT_SECONDS

    def _variables(self, run: StoredRun, rank: int) -> tuple[Mapping[str, str], socket.socket | None]:
        """The rank's environment, and on rank 0 the socket for its store."""
        if self.launch is not None and self.launch.launcher == "srun":
            return variables.under_srun(self.launch, run, lambda: self._is_cancelled(run))
        if self._request.nproc_per_node is None:
            return os.environ, None
        if listener := None if rank else variables.listening("127.0.0.1"):
            self._port = listener.getsockname()[1]
        return variables.as_torchrun(os.environ, run.plan.run_id, rank, run.plan.ranks, self._port), listener

    def _is_cancelled(self, run: StoredRun) -> bool:
        return bool(self._relay.arrived or read_shared(run.folder.stop(run.plan.attempt)))

    def _await_parity(self, run: StoredRun, rank: int) -> None:
        """Rank 0 makes the extra runs. They come first, since a script may resume from what the real run saves."""
        compared = run.folder.compared(run.plan.attempt)
        while rank and self.launch and not stat_shared(compared):
            if self._is_cancelled(run):
                raise Interrupted(INTERRUPTED)
            time.sleep(0.2)
        if rank:
            return
        if not run.folder.parity.exists():  # after a restart, it does
            ranks = (
                max(min(2, self.launch.ranks), self.launch.local_ranks) if self.launch else self._request.nproc_per_node
            )
            result = parity.compare(self._request, ranks, self._protection, run.plan)
            try:
                write_atomically(run.folder.parity, encode(result))
            except OSError as error:
                notices.say(f"{run.folder.parity} cannot be written: {error.strerror}. The run cannot pass.")
        if self._relay.arrived:  # a script that starts now would never get a Ctrl-C that the terminal has sent
            raise Interrupted(INTERRUPTED)
        notices.say("the script itself, under every check")
        with contextlib.suppress(OSError):  # an empty file needs no space
            compared.touch()


class _Script:
    """After an interrupt it counts as killed, however it exits. With `waits`, not before all ranks have exited."""

    def __init__(self, process: ScriptProcess, folder: RankFolder, relay: SignalRelay, waits: bool) -> None:
        self.pid, self._process, self._folder, self._relay, self._waits = process.pid, process, folder, relay, waits

    def poll(self) -> int | None:
        if (status := self._process.poll()) is None or not self._relay.arrived:
            return status
        self._relay.mark_exited(self._folder)
        return None if self._waits and any(self._relay.remaining()) else -self._relay.arrived[0]

    def send_signal(self, number: int, /) -> None:
        self._waits = self._waits and number != signal.SIGKILL
        self._process.send_signal(number)
