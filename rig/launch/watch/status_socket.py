"""Receives what a script's processes cannot put into the run's folder, and word of what they have put there."""

import contextlib
import secrets
import socket
import threading
from collections import Counter

_MOST_BYTES = 4096


class StatusSocket:
    """An abstract socket, which needs no file system. Messages are `TOKEN NOTICE PROBLEM`."""

    def __init__(self) -> None:
        self.name, self.token = f"rig-{secrets.token_hex(8)}", secrets.token_hex(8)  # any user can list the names
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(f"\0{self.name}")
        self.counts: Counter[str] = Counter()
        """By `rig.rank.script.spec.Notice`."""
        self._problem = ""
        self._thread = threading.Thread(target=self._receive, daemon=True)
        self._thread.start()

    def close(self) -> str:
        """The first problem, if there was one."""
        with contextlib.suppress(OSError):  # it is closed already
            self._socket.sendto(self.token.encode(), f"\0{self.name}")
        self._thread.join()
        self._socket.close()
        return self._problem

    def _receive(self) -> None:
        while (message := self._socket.recv(_MOST_BYTES).decode(errors="replace")) != self.token:
            token, _, rest = message.partition(" ")
            if token == self.token:
                notice, _, problem = rest.partition(" ")
                self.counts[notice] += 1
                self._problem = self._problem or problem
