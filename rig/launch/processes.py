"""A rank's process, as a supervisor sees it."""

from dataclasses import dataclass, field
from typing import Protocol

import psutil

from rig.store.folder import RankFolder
from rig.store.records import Ending

POLL_SECONDS = 0.01


class Process(Protocol):
    @property
    def pid(self) -> int: ...

    def poll(self) -> int | None: ...

    def send_signal(self, number: int, /) -> None: ...


@dataclass(eq=False)
class Rank:
    process: Process
    folder: RankFolder
    ending: Ending | None = field(default=None, kw_only=True)


def is_suspended(process: Process) -> bool:
    try:
        return psutil.Process(process.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.Error:
        return False
