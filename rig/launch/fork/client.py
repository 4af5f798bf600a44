"""The client of the fork server. One server lives as long as this process, so only a first run waits for torch."""

import atexit
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection

from rig.errors import CannotStart
from rig.launch import boot
from rig.launch.fork.jobs import Job, carrier

_SERVER = "rig.launch.fork.server"
# Read as torch or Python starts, so a change needs a new server.
_READ_AT_START = ("TORCH", "PYTORCH_", "OMP_", "MKL_", "LD_", "PYTHONHASHSEED", "PYTHONWARNINGS", "PYTHONUTF8")


class ServerLost(CannotStart):
    pass


def _start_server(descriptor: int) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, "-u", "-P", boot.__file__, str(descriptor), json.dumps(list(map(str, sys.path))), _SERVER],
        pass_fds=[descriptor],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C goes to the supervisor alone
    )


class ForkServer:
    def __init__(self, start: Callable[[int], "subprocess.Popen[bytes] | Child"] = _start_server) -> None:
        """`start` starts the process that serves on the descriptor that it is given."""
        ours, theirs = socket.socketpair()
        with theirs:
            theirs.setblocking(True)
            self._process = start(theirs.fileno())
        ours.setblocking(True)
        self._connection = Connection(ours.detach())
        self._lock = threading.RLock()
        self._ended: dict[int, int] = {}
        self._running: set[int] = set()
        self._used = False
        self.settings = _settings()

    @property
    def alive(self) -> bool:
        return not self._connection.closed and self._process.poll() is None

    @property
    def idle(self) -> bool:
        return not self._running

    def start(self, job: Job) -> "Child":
        with self._lock:
            try:
                self._connection.send(job)
                if job.log is None:
                    with carrier(self._connection.fileno()) as handle:
                        socket.send_fds(handle, [b"\0"], job.streams)
                while (pid := self._receive()) is None:
                    pass
            except (EOFError, OSError):
                self.close()
                raise ServerLost(f"the fork server ended with status {self._process.returncode}") from None
            except BaseException:  # interrupted in mid-message, or before the job's id was known
                self.close()
                raise
            self._used = True
            self._ended.pop(pid, None)
            self._running.add(pid)
            return Child(self, pid)

    def status(self, pid: int) -> int | None:
        with self._lock:
            try:
                while self._connection.poll():
                    self._receive()
            except (EOFError, OSError):  # its children die with it
                self._ended.setdefault(pid, -signal.SIGKILL)
            return self._ended.pop(pid, None)

    def send_signal(self, pid: int, number: int) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._connection.send((pid, number))

    def close(self) -> None:
        """End the server and all that it started."""
        self._connection.close()
        if not self._used:  # it may still be importing torch
            self._process.terminate()
        self._process.wait()

    def forget(self) -> None:
        """Call it in a fork of the client. While a copy of the socket is open, the server cannot detect an exit."""
        self._connection.close()

    def _receive(self) -> int | None:
        """Read one message. Returns the process id if a job has started."""
        kind, pid, status = self._connection.recv()
        if kind == "started":
            return int(pid)
        self._running.discard(pid)
        self._ended[pid] = status
        return None


@dataclass
class Child:
    server: ForkServer
    pid: int
    returncode: int | None = None

    def poll(self) -> int | None:
        if self.returncode is None:
            self.returncode = self.server.status(self.pid)
        return self.returncode

    def send_signal(self, number: int) -> None:
        if self.returncode is None:
            self.server.send_signal(self.pid, number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def wait(self) -> int:
        while (status := self.poll()) is None:
            time.sleep(0.002)
        return status


_servers: list[ForkServer] = []
_lock = threading.Lock()


def server() -> ForkServer:
    with _lock:
        for stale in [each for each in _servers if not each.alive or (each.idle and each.settings != _settings())]:
            _servers.remove(stale)
            stale.close()
        if not _servers or _servers[-1].settings != _settings():
            _servers.append(ForkServer())
        return _servers[-1]


def _settings() -> dict[str, str]:
    # Importing torch sets TORCHINDUCTOR_CACHE_DIR.
    return {k: v for k, v in os.environ.items() if k.startswith(_READ_AT_START) and k != "TORCHINDUCTOR_CACHE_DIR"}


@atexit.register
def close_all() -> None:
    while _servers:
        _servers.pop().close()


def _forget_all() -> None:
    while _servers:
        _servers.pop().forget()


os.register_at_fork(after_in_child=_forget_all)
