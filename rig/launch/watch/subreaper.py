"""The parent of a watched script's process. If the supervisor is killed, it ends all that the script started.

It is a subreaper, so daemons stay its descendants. It leaves the supervisor's session once the script has started, so
the script keeps the terminal, and SIGKILL to the supervisor's process group does not reach it.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection

import psutil

from rig.launch import boot, process_tree

_SENT_TO_WHOLE_JOBS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


class ScriptProcess:
    """The supervisor's handle on a command that runs under a subreaper. Any thread may use it."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], descriptor: int | None) -> None:
        """The command inherits `descriptor`, and all that are inheritable: the shell's <(...) and MPI pass some."""
        ours, theirs = socket.socketpair()
        passed = [theirs.fileno(), *([] if descriptor is None else [descriptor])]
        with theirs:
            for each in passed:
                os.set_inheritable(each, True)
            arguments = [boot.__file__, str(theirs.fileno()), json.dumps(sys.path, default=str), __name__]
            self._subreaper = subprocess.Popen([sys.executable, "-P", *arguments], close_fds=False)
            for each in passed:
                os.set_inheritable(each, False)
        self._connection, self._lock = Connection(ours.detach()), threading.Lock()
        self._status: int | None = None
        try:
            self._connection.send((list(command), dict(environment)))
            answer: int | OSError = self._connection.recv()
        except (EOFError, ConnectionError):
            answer = OSError(f"the process that starts the script ended with status {self._subreaper.wait()}")
        if isinstance(answer, OSError):
            raise answer
        self.pid, self._process = answer, None
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process = psutil.Process(self.pid)  # psutil does not signal a later process with this id

    def poll(self) -> int | None:
        with self._lock:
            if self._status is None and self._connection.poll():
                try:
                    self._status = self._connection.recv()
                except EOFError:  # the command dies with the subreaper
                    self._status = -signal.SIGKILL
            return self._status

    def send_signal(self, number: int, /) -> None:
        if self._process is not None:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._process.send_signal(number)

    def release(self) -> None:
        """End the subreaper, but not the processes that the command has left running."""
        self._subreaper.kill()
        self._subreaper.wait()


def serve(descriptor: int) -> None:
    for number in _SENT_TO_WHOLE_JOBS:
        if signal.getsignal(number) != signal.SIG_IGN:  # the command inherits that, and no handler
            signal.signal(number, lambda *_: None)
    process_tree.adopt_orphans()
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    with contextlib.suppress(EOFError, ConnectionError):
        command, environment = connection.recv()
        try:
            child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=process_tree.die_with_parent)
        except OSError as error:
            connection.send(error)
            return
        os.setsid()
        # A copy here would keep the command's pipes and its listening socket open.
        for each in set(map(int, os.listdir("/proc/self/fd"))) - {descriptor}:  # noqa: PTH208
            with contextlib.suppress(OSError):
                os.close(each)
        connection.send(child.pid)
        threading.Thread(target=_reap, args=(child.pid, connection), daemon=True).start()
        connection.recv()  # nothing more is sent, so this ends when the supervisor does
    process_tree.end_children()
    os._exit(0)


def _reap(command: int, connection: Connection) -> None:
    with contextlib.suppress(OSError):  # no child is left, or no supervisor
        while True:
            pid, status = os.wait()
            if pid == command:
                connection.send(os.waitstatus_to_exitcode(status))
                command = 0
