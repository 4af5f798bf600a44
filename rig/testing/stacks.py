"""Where a rank was when it crashed, exited or was stopped."""

import faulthandler
import os
import re
import signal
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import NoReturn, TextIO

_MACHINERY = re.compile(r'File ".*/(_pytest|pluggy|rig/(testing|launch|virtual))/')


@contextmanager
def dumped_on_exit(file: TextIO) -> Iterator[None]:
    """Write the stacks to `file` if the rank ends by SIGTERM or `os._exit`."""
    os_exit, owner = os._exit, os.getpid()

    def dump_and_exit(status: int) -> NoReturn:
        if os.getpid() == owner:  # a forked worker ends this way too
            faulthandler.dump_traceback(file)
        os_exit(status)

    faulthandler.register(signal.SIGTERM, file, chain=True)
    os._exit = dump_and_exit
    try:
        yield
    finally:
        os._exit = os_exit


def of_traceback(trace: TracebackType) -> str:
    """In faulthandler's format."""
    frames = reversed(traceback.extract_tb(trace))
    lines = (f'  File "{frame.filename}", line {frame.lineno} in {frame.name}' for frame in frames)
    return "\n".join(("Stack (most recent call first):", *lines))


def trimmed(dump: str) -> str:
    kept = (line for line in dump.splitlines() if not _MACHINERY.search(line) and not line.startswith("Extension mod"))
    return "\n".join(filter(None, kept))
