"""What passes between pytest's process and a rank. The files live only as long as the test, and have no version."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import Struct

from rig.store.folder import RankFolder, RunFolder
from rig.testing.marker import Options


@dataclass(frozen=True)
class Invocation:
    """How to start pytest again so that it collects one module as the first session did."""

    arguments: list[str]
    plugins: list[str]
    folder: Path
    module: Path
    basetemp: Path
    worker: dict[str, Any] | None  # pytest-xdist's `workerinput`


@dataclass(frozen=True)
class TestSpec:
    """One rank's part in one test."""

    invocation: Invocation
    names: tuple[str, ...]
    options: Options
    folder: RunFolder
    run_id: str
    rank: int
    tmp_path: Path
    fixtures: dict[str, bytes]
    coverage: bytes | None

    def files(self, rank: int) -> "RankFiles":
        return RankFiles(self.folder.rank(0, rank).path)


class RankFiles(RankFolder):
    @property
    def errors(self) -> Path:
        return self.path / "errors.log"

    @property
    def messages(self) -> Path:
        return self.path / "messages.jsonl"

    @property
    def coverage(self) -> Path:
        return self.path / "coverage"


class DeviceChosen(Struct, tag=True):
    """The rank has its devices: `cpu`, `cuda` or `virtual`."""

    device: str


class Reported(Struct, tag=True):
    """The end of a phase, or a failed subtest."""

    when: str
    report: dict[str, Any]  # as pytest serialises it
    time: float
    error: str = ""
    stack: str = ""
    lost_peer: bool = False
    journaled: bool = False  # the checks saw the error; subtests and unittest catch theirs before
    subtest: bool = False
    exits: bool = False  # by `pytest.exit`

    @property
    def raised(self) -> bool:
        """Whether an exception other than a skip ended it, even one that `xfail` expects."""
        return bool(self.error) and (self.report["outcome"] == "failed" or "wasxfail" in self.report)


class Warned(Struct, tag=True, frozen=True):
    message: str
    categories: tuple[tuple[str, str], ...]  # the module and name of its class, then of each base
    filename: str
    lineno: int


Message = DeviceChosen | Reported | Warned
