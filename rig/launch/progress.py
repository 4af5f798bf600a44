"""A progress bar that appears only on a terminal, and only once a run has turned out to be long."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_QUIET_SECONDS = 1.0
_REFRESH_SECONDS = 0.1


@contextmanager
def bar(unit: str, total: int, done: Callable[[], int], *, wanted: bool) -> Iterator[Callable[[], None]]:
    """Yields a function to call whenever `done()` may have risen."""
    console = Console(stderr=True)
    if not (wanted and console.is_terminal):
        yield lambda: None
        return
    columns = (TextColumn(unit), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    progress = Progress(*columns, console=console, transient=True, auto_refresh=False)
    task, due = progress.add_task(unit, total=total), time.monotonic() + _QUIET_SECONDS

    def update() -> None:
        nonlocal due
        if (now := time.monotonic()) >= due:
            due = now + _REFRESH_SECONDS
            if not progress.live.is_started:
                stack.enter_context(progress)
            progress.update(task, completed=done(), refresh=True)

    with ExitStack() as stack:
        yield update
