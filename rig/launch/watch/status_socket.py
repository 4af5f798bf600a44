"""Receives what a script's processes cannot put into the run's folder: heartbeats and storage errors."""

import contextlib
import secrets
import socket
import threading

_MOST_BYTES = 4096


class StatusSocket:
    """An abstract socket, which needs no file system. Messages are `TOKEN PROBLEM`; an empty problem is a heartbeat."""

    def __init__(self) -> None:
        self.name, self.token = f"rig-{secrets.token_hex(8)}", secrets.token_hex(8)  # any user can list the names
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(f"\0{self.name}")
        self.heartbeats, self._problem = 0, ""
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
            token, _, problem = message.partition(" ")
            if token == self.token:
                self.heartbeats += 1
                self._problem = self._problem or problem
