"""Finds the exit status of a process and the exception that caused it, however the process exits."""

import os
import sys
import threading
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from types import TracebackType
from typing import Any

from rig.errors import is_error
from rig.patching import Function, Patches, forget_own_frames

End = Callable[[int, BaseException | None], None]


def install(patches: Patches, end: End, progress: Callable[[], float]) -> Callable[[], None]:
    """`end` gets the exit status, and the exception that led to it. Returns what to call as the interpreter exits."""
    intended: list[tuple[float, int, BaseException | None]] = []

    def on_exception(
        excepthook: Function, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if not hasattr(sys, "ps1"):  # an interactive console goes on
            end(1, error)
        excepthook(kind, error, trace)

    def on_exit(sys_exit: Function, code: Any = None, /) -> None:
        """Hydra and `mp.spawn` print an exception and then exit. The script may yet catch that and go on."""
        intended[:] = [(progress(), *outcome(SystemExit(code), sys.exception()))]
        sys_exit(code)

    def on_os_exit(os_exit: Function, status: int) -> None:
        end(*outcome(SystemExit(status), sys.exception()))
        os_exit(status)

    def in_child(bootstrap: Function, process: BaseProcess, *args: Any, **kwargs: Any) -> Any:
        """A child of multiprocessing catches every exception, and a forked one runs no exit handler."""
        run = process.run

        def followed() -> None:
            try:
                run()
            except BaseException as error:
                forget_own_frames(error)
                end(*outcome(error, error.__context__))
                raise
            end(0, None)

        vars(process)["run"] = followed
        return bootstrap(process, *args, **kwargs)

    def at_exit() -> None:
        last = getattr(sys, "last_value", None)  # set even if the script has replaced the hook
        if last is not None and not hasattr(sys, "ps1"):
            end(1, last)
        elif intended and intended[0][0] == progress():
            end(*intended[0][1:])
        else:
            end(0, None)

    patches.wrap(sys, "excepthook", on_exception)
    patches.wrap(sys, "exit", on_exit)
    patches.wrap(os, "_exit", on_os_exit)
    patches.wrap(BaseProcess, "_bootstrap", in_child)
    return at_exit


def follow_children(patches: Patches, failed: Callable[[], None]) -> None:
    """A child of multiprocessing that raises ends with status 1, and its parent may never check that."""

    def joined(join: Function, process: BaseProcess, timeout: float | None = None) -> None:
        join(process, timeout)
        if process.exitcode == 1:
            failed()

    patches.wrap(BaseProcess, "join", joined)


def follow_threads(patches: Patches, crashed: Callable[[BaseException], None]) -> None:
    """An exception that ends a thread leaves the exit status at 0. A script may replace `threading.excepthook`."""

    def started(start: Function, thread: threading.Thread) -> None:
        report = getattr(thread, "_invoke_excepthook", None)

        def failed(thread: threading.Thread) -> None:
            if isinstance(error := sys.exception(), Exception):
                crashed(error)
            if report is not None:
                report(thread)

        vars(thread)["_invoke_excepthook"] = failed
        start(thread)

    patches.wrap(threading.Thread, "start", started)


def outcome(error: BaseException, handled: BaseException | None) -> tuple[int, BaseException | None]:
    """The status that an exception ends a process with, and its cause: for SystemExit, the one being handled."""
    if not isinstance(error, SystemExit):
        return 1, error
    status = error.code if isinstance(error.code, int) else int(error.code is not None)
    if isinstance(handled, KeyboardInterrupt):
        return status, handled
    if status:
        return status, None if isinstance(handled, SystemExit) else handled
    return status, handled if is_error(handled) else None  # status 0 can hide one, as from `finally: os._exit(0)`
