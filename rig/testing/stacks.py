"""Where a rank was when it crashed, left or was stopped."""

import faulthandler
import os
import re
import signal
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType
from typing import NoReturn

from rig.store.folder import STACK_SIGNAL

_MACHINERY = re.compile(r'File ".*/(_pytest|pluggy|rig/(testing|launch|virtual))/')


@contextmanager
def dumped_to(path: Path) -> Iterator[None]:
    file, leave, owner = path.open("w"), os._exit, os.getpid()  # faulthandler keeps the file open

    def leave_a_trace(status: int) -> NoReturn:
        if os.getpid() == owner:  # a forked worker ends this way too
            faulthandler.dump_traceback(file)
        leave(status)

    faulthandler.enable(file)
    faulthandler.register(STACK_SIGNAL, file)
    faulthandler.register(signal.SIGTERM, file, chain=True)
    os._exit = leave_a_trace
    try:
        yield
    finally:
        os._exit = leave


def of_traceback(trace: TracebackType) -> str:
    """In the form of faulthandler's."""
    frames = reversed(traceback.extract_tb(trace))
    lines = (f'  File "{frame.filename}", line {frame.lineno} in {frame.name}' for frame in frames)
    return "\n".join(("Stack (most recent call first):", *lines))


def trimmed(dump: str) -> str:
    kept = (line for line in dump.splitlines() if not _MACHINERY.search(line) and not line.startswith("Extension mod"))
    return "\n".join(filter(None, kept))
