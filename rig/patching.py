"""Replacing attributes for a while, without showing in tracebacks."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

_HIDDEN = tuple(str(Path(__file__).parent / part) for part in ("hooks", "training/script"))


def replace(stack: ExitStack, owner: Any, name: str, value: Any) -> None:
    if name in vars(owner):
        stack.callback(setattr, owner, name, vars(owner)[name])
    else:
        stack.callback(delattr, owner, name)
    setattr(owner, name, value)


def forget_own_frames(error: BaseException) -> None:
    """Take the wrappers that an exception has just passed out of its traceback. A bare `raise` adds none back."""
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_code.co_filename.startswith(_HIDDEN):
        trace = trace.tb_next
    error.__traceback__ = trace
