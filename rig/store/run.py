"""A run's folder as the checks read it."""

import contextlib
import itertools
from dataclasses import dataclass, replace

from msgspec import structs

from rig.errors import UsageError
from rig.store import loading, records
from rig.store.folder import RankFolder, RunFolder
from rig.store.parity import FORMAT, ParityResult
from rig.store.reader import Journal
from rig.store.records import Ending, Plan


@dataclass(frozen=True)
class StoredRun:
    """The attempt that `plan` describes. Each launch of ranks by a watched script is an attempt too."""

    folder: RunFolder
    plan: Plan
    last: bool = True
    """Whether no training followed, so that a failure of the script that started the ranks counts against it."""

    @classmethod
    def open(cls, folder: RunFolder) -> "StoredRun":
        return cls(folder, load_plan(folder)).latest()

    def latest(self) -> "StoredRun":
        """A watched script may have started more ranks since the plan was stored."""
        launches = itertools.takewhile(bool, map(self.launch, itertools.count(self.plan.attempt)))
        return replace([self, *filter(None, launches)][-1], last=True)

    def launch(self, attempt: int) -> "StoredRun | None":
        """That attempt, if a watched script started its ranks."""
        with contextlib.suppress(OSError, ValueError):
            if 0 < (ranks := int(str(self.folder.ranks(attempt).readlink()))) <= records.MAX_RANKS:
                plan = structs.replace(self.plan, attempt=attempt, ranks=ranks, world_size=ranks)
                return StoredRun(self.folder, plan, last=False)
        return None

    def script(self) -> RankFolder | None:
        """The files of the script's first process, if that started these ranks."""
        for attempt in range(self.plan.attempt, -1, -1):
            if self.launch(attempt) is None:
                break
            if (script := self.folder.script(attempt)).path.exists():
                return script
        return None

    def is_restart(self, attempt: int) -> bool:
        """Whether a new supervisor began that attempt. If not, it is a script's next launch."""
        return self.folder.script(attempt).path.exists() or self.launch(attempt) is None

    def parity(self) -> ParityResult:
        result = loading.load(self.folder.parity, ParityResult, FORMAT, "the result of parity")
        if result.run_id != self.plan.run_id:
            raise UsageError(f"{self.folder.parity} belongs to run {result.run_id}.")
        return result

    def rank(self, rank: int) -> RankFolder:
        return self.folder.rank(self.plan.attempt, rank)

    def ranks(self) -> list[RankFolder]:
        return [self.rank(rank) for rank in range(self.plan.ranks)]

    def journals(self) -> list[Journal]:
        return [Journal(folder.journal, self.plan.run_id, rank) for rank, folder in enumerate(self.ranks())]


def load_plan(folder: RunFolder) -> Plan:
    return loading.load(folder.plan, Plan, records.FORMAT, "a run's plan")


def load_ending(folder: RankFolder) -> Ending:
    return loading.load(folder.ending, Ending, records.FORMAT, "the record of a rank's end")


def read_ending(folder: RankFolder) -> Ending | None:
    try:
        return load_ending(folder)
    except UsageError:
        return None
