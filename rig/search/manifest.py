"""A sweep's folder, and its manifest, which lists the cells and their settings."""

import contextlib
import fcntl
import itertools
import os
import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import yaml
from msgspec import Struct

from rig.config import limits
from rig.config.schema import KEYS, Config
from rig.config.validation import validate
from rig.errors import UsageError, prefixed
from rig.launch import plans, verdicts
from rig.report import files
from rig.report.model import load_report
from rig.report.wording import count
from rig.store import loading
from rig.store.folder import RunFolder, encode, write_atomically

if TYPE_CHECKING:
    from rig.config.sweep import Variant

FORMAT = 1
ALONE = "."  # the folder of a single run that was submitted to Slurm

_SWEEP_KEYS = ("launcher", "slurm", "out")  # these may change when a sweep is run again
_CELL_FOLDER = re.compile(r"\d{1,9}-[\w.=-]{0,200}", re.ASCII)


class Cell(Struct, kw_only=True):
    folder: str
    settings: dict[str, str]
    scenario: str | None
    overrides: list[str]
    values: str  # YAML, since JSON has no infinity and no numbers as keys


class Manifest(Struct, kw_only=True):
    format: int = FORMAT
    id: str
    cells: list[Cell]


def describe(variants: Sequence["Variant"], *, alone: bool = False) -> Manifest:
    cells = []
    for index, variant in enumerate(variants):
        config = variant.config
        words = [plans.name_of(config), *(f"{k}={v}" for k, v in variant.settings.items() if k != "scenario")]
        name = re.sub(r"[^\w.=-]", "_", "-".join(words), flags=re.ASCII)[:100]
        values = {key: value for key, value in config.values().items() if key not in _SWEEP_KEYS}
        cells.append(
            Cell(
                folder=ALONE if alone else f"{index:0{len(str(len(variants) - 1))}}-{name}",
                settings=variant.settings,
                scenario=config.scenario,
                overrides=[each for each in config.overrides if not re.match(r"[+~]*(launcher|slurm)\b", each)],
                values=yaml.dump(values, Dumper=getattr(yaml, "CSafeDumper", yaml.SafeDumper), sort_keys=False),
            )
        )
    return Manifest(id=secrets.token_hex(4), cells=cells)


@dataclass(frozen=True)
class SweepFolder:
    path: Path

    @property
    def manifest(self) -> Path:
        return RunFolder(self.path).manifest

    @property
    def slurm(self) -> Path:
        return self.path / "slurm"

    @property
    def jobs(self) -> Path:
        return self.slurm / "jobs.json"

    def cell(self, cell: Cell) -> RunFolder:
        return RunFolder(self.path / cell.folder)

    def config(self, cell: Cell) -> Config:
        """The config from when the sweep began. Later changes to the YAML files do not affect it."""
        try:
            limits.check_yaml(cell.values)
            values = yaml.load(cell.values, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
            if not isinstance(values, dict) or not values.keys() <= set(KEYS):
                raise ValueError("they are not the keys of a run")
            config = validate(Config().values() | values, explicit=())  # a key that a later release adds has a default
            if "_target_" not in config.workload:
                raise ValueError("they name no workload")
        except (yaml.YAMLError, ValueError) as error:
            raise self._damaged(f"the values of {cell.folder} are wrong: {' '.join(str(error).split())}") from None
        return replace(config, out=str(self.cell(cell).path), scenario=cell.scenario, overrides=tuple(cell.overrides))

    def load(self) -> Manifest:
        manifest = loading.load(self.manifest, Manifest, FORMAT, "a sweep's manifest", loading.MAX_REPORT_BYTES)
        folders = [cell.folder for cell in manifest.cells]
        distinct = len(set(folders)) == len(folders) and all(map(_CELL_FOLDER.fullmatch, folders))
        if not folders or not (distinct or folders == [ALONE]):
            raise self._damaged("it must list cells, each in a folder of its own beside it")
        return manifest

    def require_compatible(self, wanted: Manifest) -> Manifest | None:
        """Return the stored manifest if the folder holds the same sweep. Refuse one that holds anything else."""
        with prefixed("out: "):
            files.require_room(self.path)
        if not os.path.lexists(self.manifest):
            RunFolder(self.path).require_free()
            for cell in wanted.cells:
                if cell.folder != ALONE and os.path.lexists(path := self.cell(cell).path):
                    raise UsageError(f"out: the sweep would overwrite {path}. Choose another folder.")
            return None
        stored = self.load()
        if difference := self._difference(stored, wanted):
            what = "run" if stored.cells[0].folder == ALONE else "sweep"
            raise UsageError(f"out: {self.path} holds a different {what}: {difference}. Choose another folder.")
        return stored

    @contextlib.contextmanager
    def opened(self, wanted: Manifest) -> Iterator[Manifest]:
        """Start or resume the sweep, and lock it against other launchers."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".sweep.lock").open("ab")
        except OSError as error:
            raise UsageError(f"out: cannot write to {self.path}: {error.strerror}. Choose another folder.") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(f"out: the sweep in {self.path} is still running. Wait for it to end.") from None
            except OSError:
                pass  # some cluster file systems have no locks
            if (manifest := self.require_compatible(wanted)) is None:
                write_atomically(self.manifest, encode(manifest := wanted))
            yield manifest

    def clear(self, cell: Cell) -> None:
        """Move the files of the cell's previous try to `earlier/`."""
        folder = self.cell(cell)
        if os.path.lexists(folder.plan):
            own = [folder.report, folder.config, *folder.path.glob("attempt-*"), folder.plan]
            tries = (self.path / "earlier" / cell.folder / f"try-{number}" for number in itertools.count())
            (archive := next(path for path in tries if not path.exists())).mkdir(parents=True)
            for path in own if cell.folder == ALONE else list(folder.path.iterdir()):
                if os.path.lexists(path):
                    path.rename(archive / path.name)
        folder.report.unlink(missing_ok=True)

    def mark_waiting(self, cell: Cell) -> None:
        self.clear(cell)
        folder = self.cell(cell)
        folder.path.mkdir(exist_ok=True)
        verdicts.store(folder, verdicts.pending(folder, plans.plan(self.config(cell)), "The run has not started."))

    def has_verdict(self, cell: Cell) -> bool:
        try:
            report = load_report(self.cell(cell).report)
        except loading.NewerFormat:
            raise
        except UsageError:
            return False
        return report.final and report.verdict != "incomplete"

    def _difference(self, stored: Manifest, wanted: Manifest) -> str | None:
        if len(stored.cells) != len(wanted.cells):
            return f"it has {count(len(stored.cells), 'cell')}, and this one {len(wanted.cells):,}"
        for old, new in zip(stored.cells, wanted.cells, strict=True):
            subject = "it" if old.folder == ALONE else f"its cell {old.folder}"
            if old.values != new.values:
                before, now = self.config(old).values(), self.config(new).values()
                for key in (key for key in KEYS if key not in _SWEEP_KEYS):
                    if yaml.safe_dump(before[key]) != yaml.safe_dump(now[key]):  # NaN is not equal to itself
                        return f"{subject} has {key}={before[key]}, and this one {key}={now[key]}"
            if old.folder != new.folder and ALONE in (old.folder, new.folder):
                return "only one of the two has --multirun"
            if old.folder != new.folder:
                return f"it has the cell {old.folder} in place of {new.folder}"
        return None

    def _damaged(self, reason: str) -> UsageError:
        return UsageError(f"{self.manifest} is not a sweep's manifest: {reason.rstrip('.')}.")
