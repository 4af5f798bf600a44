"""Keeps the ranks' latest events in a private folder on this node, and packs them into the run's folder."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import socket
import tempfile
import threading
import time
from pathlib import Path

import psutil

from rig.rank.spec import idle_beside, spool_of
from rig.store.folder import RankFolder, sync, write_atomically
from rig.store.lines import CONTINUED
from rig.store.packer import Packer, spool_progress
from rig.store.reader import tail
from rig.store.run import StoredRun
from rig.store.writer import SPOOL_FILE_BYTES

_NETWORK = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "panfs", "wekafs", "fuse")
_UNLOCKED_SECONDS = 60.0  # a new spool is locked long before this
_TICK_SECONDS = 0.25
_SECONDS_FOR_A_RANK, _LONGEST_SECONDS = 1.0, 32.0


def period(elapsed: float, steady: float) -> float:
    """The seconds between two uses of the run's folder. A job's start is followed closely: most faults show there."""
    return min(steady, max(_TICK_SECONDS, elapsed / 4))


class _RankSpool:
    def __init__(self, run: StoredRun, folder: RankFolder, rank: int, path: Path | None) -> None:
        self._folder, self._path, self._syncs = folder, path, run.plan.nodes > 1
        self._packer = None if path is None else Packer(folder, path, run.plan.run_id, rank)
        self._lock, self._finished = threading.Lock(), False
        self._head = self._synced = 0  # sizes of journal.jsonl
        self._spooled = 0, 0

    @property
    def problem(self) -> str | None:
        return self._packer.problem if self._packer else None

    def progress(self) -> tuple[int, ...]:
        if not self._finished:
            if self._path is not None:
                self._spooled = max(self._spooled, spool_progress(self._path))
            if not any(self._spooled):
                with contextlib.suppress(OSError):  # this node writes the file, so its size is never out of date
                    self._head = self._folder.journal.stat().st_size
        return self._head, *self._spooled

    def has_lost_its_spool(self) -> bool:
        if self._path is None or self._finished or not tail(self._folder.journal, 200).endswith(CONTINUED):
            return False
        try:
            return not any(self._path.iterdir()) or shutil.disk_usage(self._path).free < SPOOL_FILE_BYTES
        except OSError:
            return True

    def flush(self) -> None:
        with self._lock:
            if self._finished:
                return
            if self._syncs and (state := self._head + any(self._spooled)) != self._synced:
                self._synced = state
                sync(self._folder.journal)
            if self._packer is not None:
                self._packer.flush()

    def finish(self) -> None:
        self.progress()
        with self._lock:
            if self._finished:
                return
            self._finished = True
            if self._packer is not None and self._path is not None:
                self._packer.close()
                shutil.rmtree(self._path, ignore_errors=True)  # a script may start ranks again and again
                with contextlib.suppress(OSError):  # the pause in which the rank ended, if it was a short one
                    content = idle_beside(self._path).read_bytes()
                    if not self._folder.idle.exists():
                        write_atomically(self._folder.idle, content)


class Spool:
    """If no folder can be made, `path` is None, and the ranks write all their events to the run's folder."""

    def __init__(self, run: StoredRun, node_ranks: int) -> None:
        """`node_ranks` is the number of ranks on this node, if some of them have other supervisors."""
        self._run, self._node_ranks = run, node_ranks
        self._ranks: dict[RankFolder, _RankSpool] = {}
        self._active: set[RankFolder] = set()
        self._cleanup, self._closed = contextlib.ExitStack(), threading.Event()
        self.path: Path | None = None
        self._problem = ""
        self.is_idle = False
        """Set it while the ranks may have stalled. Their last events are then stored at once."""
        with contextlib.suppress(OSError):
            self.path = self._make(_local_folder())
        threading.Thread(target=self._flush_regularly, name="rig.spool", daemon=True).start()

    def add(self, folder: RankFolder, rank: int) -> None:
        path = None if self.path is None else spool_of(self.path, folder)
        self._ranks[folder] = _RankSpool(self._run, folder, rank, path)
        self._active.add(folder)

    def progress(self) -> list[tuple[int, ...]]:
        """It changes whenever a rank writes an event."""
        return [each.progress() for each in self._ranks.values()]

    def hides_progress(self) -> bool:
        """Whether a rank may have events that it cannot write here."""
        if any(each.has_lost_its_spool() for each in self._ranks.values()):
            self._problem = f"its spool {self.path} is full, or was deleted"
        return bool(self._problem)

    def finish(self, folder: RankFolder) -> None:
        """Store all that is left of a rank that has ended."""
        if folder in self._ranks:
            self._ranks[folder].finish()
            self._active.discard(folder)

    def close(self) -> str:
        """Returns why some events could not be stored, or "". It may be called twice."""
        self._closed.set()
        with self._cleanup:
            for each in self._ranks.values():
                each.finish()
        return next(filter(None, (each.problem for each in self._ranks.values())), self._problem)

    def _make(self, parent: Path) -> Path:
        _remove_abandoned(parent)
        path = Path(tempfile.mkdtemp(prefix=_prefix(), dir=parent))
        self._cleanup.callback(shutil.rmtree, path, ignore_errors=True)
        self._cleanup.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        return path

    def _flush_regularly(self) -> None:
        started = flushed = time.monotonic()
        while not self._closed.wait(_TICK_SECONDS):
            steady = min(_LONGEST_SECONDS, _SECONDS_FOR_A_RANK * max(self._node_ranks, len(self._active)))
            if self.is_idle or (now := time.monotonic()) - flushed >= period(now - started, steady):
                flushed = time.monotonic()
                for each in list(self._ranks.values()):
                    each.flush()


def _local_folder() -> Path:
    """On many clusters, TMPDIR is on the shared file system."""
    temporary = Path(tempfile.gettempdir()).resolve()
    kinds = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    kind = next((kinds[each] for each in (temporary, *temporary.parents) if each in kinds), "")
    return Path("/tmp") if kind.startswith(_NETWORK) and "overlay" not in kind else temporary


def _prefix() -> str:
    """No folder of the user's has it, and no spool of another host, whose lock may not show here."""
    return f"rig-spool-{hashlib.sha256(os.fsencode(socket.gethostname())).hexdigest()[:12]}-"


def _remove_abandoned(parent: Path) -> None:
    """Those of this user's supervisors on this host that were killed. A supervisor holds a lock on its spool."""
    for path in parent.glob(f"{_prefix()}*"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW))
            found = os.fstat(descriptor)
            if found.st_uid == os.getuid() and time.time() - found.st_mtime > _UNLOCKED_SECONDS:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path)
