"""A call to be made in another process, with the caller's folder, environment and `sys.path`."""

import os
import pickle
import socket
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Job:
    call: bytes
    """Pickled separately, so that only the child imports what its arguments need."""
    log: Path | None
    """Takes the child's output. With `None`, the child has `streams` instead."""
    folder: Path
    environment: dict[str, str]
    path: list[str]
    argv: list[str]
    streams: tuple[int, int, int] = (0, 1, 2)
    """The client's descriptors that become the child's stdin, stdout and stderr."""

    @classmethod
    def of(
        cls,
        function: str,
        *arguments: object,
        log: Path | None,
        argv: Sequence[str],
        environment: Mapping[str, str],
    ) -> "Job":
        """`function` is `module:name`, and returns an exit status."""
        folder = Path.cwd()
        path = [str(Path(entry).absolute()) for entry in sys.path]
        # The console script, unlike `python -m rig`, does not put the current folder on the path.
        path = path if str(folder) in path else [str(folder), *path]
        return cls(pickle.dumps((function, arguments)), log, folder, {**os.environ, **environment}, path, list(argv))


def carrier(descriptor: int) -> socket.socket:
    """A second handle on the socket to or from a server, for passing a job's streams."""
    handle = socket.socket(fileno=os.dup(descriptor))
    handle.setblocking(True)  # `socket.setdefaulttimeout` would have changed this for both handles
    return handle
