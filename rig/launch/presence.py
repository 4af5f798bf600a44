"""Shows other processes that a run is in progress."""

import contextlib
import os
import socket
import threading
import time

import msgspec

from rig.rank.watchdog import is_running
from rig.store.folder import RunFolder, read_shared, stat_shared, write_atomically

_TOUCH_SECONDS = 10.0
_ABSENT_SECONDS = 60.0  # with a margin for the difference between two hosts' clocks


class _Owner(msgspec.Struct):
    host: str
    pid: int


class Presence:
    """Kept by the process that will store the verdict."""

    def __init__(self, folder: RunFolder) -> None:
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep, args=(folder,), name="rig.presence", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _keep(self, folder: RunFolder) -> None:
        with contextlib.suppress(OSError):
            folder.alive.parent.mkdir(exist_ok=True)
            write_atomically(folder.alive, msgspec.json.encode(_Owner(socket.gethostname(), os.getpid())))
        while not self._closed.wait(_TOUCH_SECONDS):
            with contextlib.suppress(OSError):
                os.utime(folder.alive)
        with contextlib.suppress(OSError):
            folder.alive.unlink()


def is_in_progress(folder: RunFolder) -> bool:
    """A process on another host still counts for a minute after it was killed."""
    try:
        owner = msgspec.json.decode(read_shared(folder.alive), type=_Owner)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return False
    if (found := stat_shared(folder.alive)) is None or abs(time.time() - found.st_mtime) > _ABSENT_SECONDS:
        return False
    return owner.host != socket.gethostname() or (0 < owner.pid < 2**31 and is_running(owner.pid))
