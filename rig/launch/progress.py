"""A progress bar that appears only on a terminal, and only once a run has turned out to be long."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from rig.errors import UsageError
from rig.store.folder import RunFolder
from rig.store.reader import Journal, latest_step
from rig.store.run import load_plan
from rig.store.segments import Position

_QUIET_SECONDS = 1.0
_REFRESH_SECONDS, _LONGEST_SECONDS = 0.1, 5.0
_MOST_ROWS = 1 << 16


class LatestStep:
    """Called repeatedly, it reads what rank 0 has added to its journal."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._own = folder, folder.rank(0, 0)
        self._journal: Journal | None = None
        self._position, self._step = Position(), 0

    def __call__(self) -> int:
        if self._journal is None:
            self._step = latest_step(self._own.journal)
            if self._own.segment(0).exists():
                with suppress(UsageError):
                    self._journal = Journal(self._own.journal, load_plan(self._folder).run_id, 0)
        for run in self._journal.runs(self._position, _MOST_ROWS) if self._journal else ():
            self._position, self._step = run.span.end, run.steps[-1]
        return self._step


@contextmanager
def bar(unit: str, total: int, done: Callable[[], int], *, wanted: bool) -> Iterator[Callable[[], None]]:
    """Yields a function to call whenever `done()` may have risen."""
    console = Console(stderr=True)
    if not (wanted and console.is_terminal):
        yield lambda: None
        return
    columns = (TextColumn(unit), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    progress = Progress(*columns, console=console, transient=True, auto_refresh=False)
    task, due = progress.add_task(unit, total=total), (started := time.monotonic()) + _QUIET_SECONDS

    def update() -> None:
        nonlocal due
        if (now := time.monotonic()) >= due:
            due = now + min(_LONGEST_SECONDS, max(_REFRESH_SECONDS, (now - started) / 50))
            if not progress.live.is_started:
                stack.enter_context(progress)
            progress.update(task, completed=done(), refresh=True)

    with ExitStack() as stack:
        yield update
