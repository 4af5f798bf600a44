"""Printing that keeps the exit code if the pipe closes, as it does in `rig list | head`."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TextIO

from rig.launch import notices

if TYPE_CHECKING:
    from rig.report.model import Report


def say(text: str) -> None:
    _write(sys.stdout, text)


def complain(text: str) -> None:
    with notices.optional():
        _write(sys.stderr, text)


def show(report: "Report") -> None:
    from rig.report import terminal

    with ignore_closed_pipe(sys.stdout):
        terminal.show(report)


def wants_progress() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


@contextmanager
def ignore_closed_pipe(stream: TextIO | None) -> Iterator[None]:
    """Drop the rest of the output if the pipe closes. `stream` is None in a process started without it."""
    try:
        yield
        if stream is not None:
            stream.flush()
    except (BrokenPipeError, SystemExit) as error:
        # rich raises SystemExit(1) on a closed pipe.
        if stream is None or BrokenPipeError not in (type(error), type(error.__context__)):
            raise
        # Python flushes again as it exits, and a failure there would make the exit code 120.
        with open(os.devnull, "wb") as sink:  # noqa: PTH123
            os.dup2(sink.fileno(), stream.fileno())


def _write(stream: TextIO | None, text: str) -> None:
    if stream is not None:
        encoding = stream.encoding or "utf-8"
        with ignore_closed_pipe(stream):
            print(text.rstrip("\n").encode(encoding, "backslashreplace").decode(encoding), file=stream)
