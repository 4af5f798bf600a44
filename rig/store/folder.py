"""The names of everything in a run's folder."""

import contextlib
import json
import os
import secrets
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import BinaryIO

import msgspec

from rig.errors import UsageError
from rig.store.records import Plan

STACK_SIGNAL = signal.SIGUSR2  # makes a rank write its threads' stacks to `RankFolder.stack`
RENDEZVOUS_PREFIX = ".meeting-"  # of the folder in which an outside launch agrees on its run, before there is a plan
_MOST_SHARED_BYTES = 4 << 20  # the longest message has a nonce for each of 65,536 ranks


@dataclass(frozen=True)
class RankFolder:
    path: Path

    @property
    def journal(self) -> Path:
        return self.path / "journal.jsonl"

    def segment(self, number: int) -> Path:
        """A part of the journal, after its first steps."""
        return self.path / f"journal-{number:08}.bin"

    def segments(self) -> list[int]:
        names = (each.name.removeprefix("journal-").removesuffix(".bin") for each in self.path.iterdir())
        return sorted(int(name) for name in names if name.isascii() and name.isdecimal())

    @property
    def tail(self) -> Path:
        """The journal's last step, if it has segments."""
        return self.path / "journal-tail.bin"

    @property
    def kept(self) -> Path:
        """The segments around the findings, for all ranks of the attempt."""
        return self.path.parent / "kept.json"

    @property
    def log(self) -> Path:
        return self.path / "output.log"

    @property
    def stack(self) -> Path:
        return self.path / "stack.txt"

    @property
    def ending(self) -> Path:
        return self.path / "ending.json"

    @property
    def process(self) -> Path:
        """The id of a rank that a watched script started itself."""
        return self.path / "process"

    @property
    def status(self) -> Path:
        """The exit status of a rank that a watched script started itself."""
        return self.path / "status"

    @property
    def exited(self) -> Path:
        """After an interrupt: this rank has ended, and waits for others that may be saving a checkpoint."""
        return self.path / "left"

    @property
    def reached(self) -> Path:
        """Under --max-steps: the rank has its steps."""
        return self.path / "reached"

    @property
    def paused(self) -> Path:
        """Under --max-steps: the rank can be killed."""
        return self.path / "paused"

    def steps(self, synchronisation: int) -> Path:
        """Under --max-steps: the rank's step count when it came to that end of a Join, or constructor of DDP."""
        return self.path / f"steps-{synchronisation}"

    @property
    def idle(self) -> Path:
        return self.path / "idle.json"

    @property
    def heartbeat(self) -> Path:
        """Under torchrun or srun: an empty file that this rank's supervisor touches, unless its node has one."""
        return self.path / "pulse"

    @property
    def done(self) -> Path:
        """What `heartbeat` is then renamed to. Neither step needs space, so both work on a full disk."""
        return self.path / "done"


@dataclass(frozen=True)
class RunFolder:
    REFERENCE = "reference"

    path: Path

    @classmethod
    def at(cls, out: str | Path | None, name: str) -> "RunFolder":
        """The folder `out`, or a fresh one. Nothing is created yet."""
        if out is None:
            stem = "".join(c if c.isalnum() or c in "._-" else "_" for c in name)[:60]
            out = Path("outputs", f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{stem}_{secrets.token_hex(3)}")
        path = Path(out).expanduser().absolute()
        if str(path).encode(errors="replace").decode() != str(path):
            raise UsageError(f"out: the path {str(path)!a} is not UTF-8, so a report cannot name it. Choose another.")
        return cls(path)

    @property
    def plan(self) -> Path:
        return self.path / "run.json"

    @property
    def report(self) -> Path:
        return self.path / "report.json"

    @property
    def manifest(self) -> Path:
        """Only in a sweep's folder, and in that of a run that was submitted to Slurm."""
        return self.path / "sweep.json"

    @property
    def parity(self) -> Path:
        """The result of a script's extra runs."""
        return self.path / "parity.json"

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def page(self) -> Path:
        return self.path / "report.html"

    @property
    def junit(self) -> Path:
        return self.path / "junit.xml"

    @property
    def alive(self) -> Path:
        """Names the process that will store the verdict, which touches it until then."""
        return self.attempt(0) / "alive"

    def node(self, attempt: int, first_rank: int) -> Path:
        """Under torchrun or srun: an empty file, touched as long as all supervisors of that node work."""
        return self.attempt(attempt) / f"node-{first_rank}"

    def attempt(self, attempt: int) -> Path:
        return self.path / f"attempt-{attempt}"

    def rendezvous(self, attempt: int) -> Path:
        return self.attempt(attempt) / "rendezvous"

    def stop(self, attempt: int) -> Path:
        """Under torchrun or srun: why every supervisor must end its rank."""
        return self.attempt(attempt) / "stop"

    def judged(self, attempt: int) -> Path:
        """Under torchrun or srun: the verdict has been stored and shown, so the supervisors may exit."""
        return self.attempt(attempt) / "judged"

    def compared(self, attempt: int) -> Path:
        """Under torchrun or srun: rank 0's supervisor has made the extra runs, so the ranks may start."""
        return self.attempt(attempt) / "compared"

    def judge_state(self, attempt: int) -> Path:
        """What the checks have learnt from the steps so far."""
        return self.attempt(attempt) / "judge-state.bin"

    def report_so_far(self, attempt: int) -> Path:
        """The live judge's latest, if the run has checks of the user's, which `rig report` does not load."""
        return self.attempt(attempt) / "so-far.json"

    def earlier_report(self, attempt: int) -> Path:
        return self.attempt(attempt) / "report.json"

    def rank(self, attempt: int, rank: int) -> RankFolder:
        return RankFolder(self.attempt(attempt) / f"rank-{rank}")

    def script(self, attempt: int) -> RankFolder:
        """For a watched script's first process, as long as that is not a rank."""
        return RankFolder(self.attempt(attempt) / "script")

    def ranks(self, attempt: int) -> Path:
        """A link whose text is the number of ranks that a watched script has started."""
        return self.attempt(attempt) / "ranks"

    @property
    def reference(self) -> "RunFolder":
        """The one-rank run that `rig watch --parity` stored in earlier releases."""
        return RunFolder(self.path / self.REFERENCE)

    def require_free(self) -> None:
        """Refuse a folder in which a run would overwrite anything. Unrelated files may stay."""
        if any(os.path.lexists(path) for path in (self.plan, self.report, self.attempt(0), self.reference.plan)):
            raise self._taken()
        for path in filter(os.path.lexists, (self.config, self.parity)):
            raise UsageError(f"out: a run would overwrite {path}. Choose another folder.")

    def claim(self, plan: Plan) -> None:
        """Make the folder this run's. Of two runs that race for it, one is refused. A failure leaves nothing."""
        self.require_free()
        missing = missing_folders(self.path)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                file = self.plan.open("xb")
            except FileExistsError:
                raise self._taken() from None
        except OSError as error:
            remove_empty(missing)
            raise self.unwritable(error) from None
        try:
            with file:
                file.write(encode(plan))
        except OSError as error:
            self.release(missing)
            raise self.unwritable(error) from None

    def release(self, made: Sequence[Path]) -> None:
        """Undo the claim of a run that never started. `made` is what `missing_folders` gave before the claim."""
        for path in (self.report, self.config, self.plan):
            with contextlib.suppress(OSError):
                path.unlink()
        remove_empty(made)

    def unwritable(self, error: OSError) -> UsageError:
        reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        return UsageError(f"out: cannot write to {self.path}: {reason}. Choose another folder.")

    def _taken(self) -> UsageError:
        return UsageError(f"out: {self.path} holds another run. Choose another folder, or drop `out` for a fresh one.")


def missing_folders(path: Path) -> list[Path]:
    """Those that `path.mkdir(parents=True)` would make, innermost first."""
    return [each for each in (path, *path.parents) if not os.path.lexists(each)]


def remove_empty(folders: Sequence[Path]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()


def encode(record: object) -> bytes:
    try:
        content = msgspec.json.encode(record)
    except UnicodeEncodeError:  # an argument or a file's name in another encoding
        content = json.dumps(msgspec.to_builtins(record), ensure_ascii=False).encode(errors="replace")
    return msgspec.json.format(content, indent=1) + b"\n"


def write_atomically(path: Path, content: bytes) -> None:
    """A reader sees the old content or the new, never a part."""
    raw = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        raw.write_bytes(content)
        raw.replace(path)
    finally:
        raw.unlink(missing_ok=True)


def read_shared(path: Path) -> bytes:
    """What another node has written; nothing if it has not yet."""
    try:
        with _open_shared(path) as file:
            return file.read(_MOST_SHARED_BYTES)
    except OSError:
        return b""


def stat_shared(path: Path) -> os.stat_result | None:
    """NFS may cache `stat` for a minute, but contacts the server when a file is opened."""
    try:
        with _open_shared(path) as file:
            return os.fstat(file.fileno())
    except OSError:
        return None


def size_shared(path: Path) -> int:
    return found.st_size if (found := stat_shared(path)) else 0


def sync(path: Path) -> None:
    """NFS may hold back this node's writes to a file until it is closed or synced, through any descriptor."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        os.fsync(file.fileno())


def _open_shared(path: Path) -> BinaryIO:
    # NFS caches for a minute that a name was absent, unless its folder is opened again.
    os.close(os.open(path.parent, os.O_RDONLY))
    return path.open("rb")
