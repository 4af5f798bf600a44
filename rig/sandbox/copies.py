"""Copies, before the run starts, what the kernel will not copy into an overlay's upper layer by itself.

A user namespace maps one user and one group. A file or folder with another owner or group is *foreign*. The kernel does
not copy it up, so a write to it, or anywhere below it, fails with EOVERFLOW unless the upper layer has it already.
"""

import itertools
import os
import shutil
import stat
import sys
import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# These limits keep the start quick on a large file system.
_ENTRIES_IN_FOLDER = 200
_ENTRIES_IN_SEARCH = 2000
_BYTES_IN_FILE = 16 << 20
_BYTES_IN_ALL = 64 << 20
# `stat` gives this id for a foreign owner or group. It is also the id of the user "nobody".
_UNMAPPED = 65534


def likely_folders() -> list[Path]:
    """Where a script probably writes: the working directory first, then what its arguments and variables name."""
    words = [word.rpartition("=")[2] for word in sys.argv]
    values = [value for value in os.environ.values() if value.startswith("/")]
    folders = []
    for word in [".", *words, tempfile.gettempdir(), *values]:
        path = Path(os.path.realpath(word))
        folders.append(next(each for each in [path, *path.parents] if os.access(f"{each}/.", os.F_OK)))
    return list(dict.fromkeys(folders))


def foreign_paths(likely: list[Path], roots: list[Path], skipped: set[Path]) -> list[Path]:
    """The foreign paths in and above the likely folders, and near the roots of mounts. The smallest come first."""
    paths = list(likely)
    for starts in likely[:1], likely[1:], roots:
        paths += itertools.islice(_breadth_first(starts, skipped), _ENTRIES_IN_SEARCH)
    writable = [path for path in paths if os.access(path, os.W_OK, follow_symlinks=False)]
    sizes = {}
    for path in {above for each in writable for above in [each, *each.parents]}:
        with suppress(OSError):
            if _is_foreign(status := path.lstat()):
                sizes[path] = status.st_size
    return sorted(sizes, key=sizes.__getitem__)


def _breadth_first(folders: list[Path], skipped: set[Path]) -> Iterator[Path]:
    queue = deque(folders)
    while queue:
        with suppress(OSError), os.scandir(queue.popleft()) as entries:
            for entry in itertools.islice(entries, _ENTRIES_IN_FOLDER):
                if (path := Path(entry)) not in skipped and not entry.is_symlink():
                    yield path
                    if entry.is_dir():
                        queue.append(path)


def _is_foreign(status: os.stat_result) -> bool:
    ids = status.st_uid, status.st_gid
    return ids != (os.geteuid(), os.getegid()) or _UNMAPPED in ids


def copy_access(source: Path, copy: Path) -> None:
    """Let this process do with the copy what it may do with the source."""
    status = source.stat()
    mode = stat.S_IMODE(status.st_mode)
    try:
        os.chown(copy, status.st_uid, status.st_gid)
    except OSError:
        # The copy stays ours, so the owner's bits apply.
        allowed = sum(bit for bit in (os.R_OK, os.W_OK, os.X_OK) if os.access(source, bit))
        mode = mode & ~stat.S_IRWXU | allowed << 6
    copy.chmod(mode)
    os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))


class Copier:
    """Copies small files, up to a limit for all of them."""

    def __init__(self) -> None:
        self._bytes_left = _BYTES_IN_ALL

    def copy_file(self, source: Path, copy: Path) -> bool:
        """False if the file is too large, or is no regular file that this process can change."""
        status = source.lstat()
        fits = status.st_size <= min(_BYTES_IN_FILE, self._bytes_left)
        if not (fits and stat.S_ISREG(status.st_mode) and os.access(source, os.R_OK | os.W_OK)):
            return False
        self._bytes_left -= status.st_size
        shutil.copyfile(source, copy)
        copy_access(source, copy)
        return True

    def copy_up(self, paths: list[Path], lower: Path, upper: Path) -> None:
        """Put those of the paths that are below `lower` into the upper layer. A folder's entries are not copied."""
        folders: set[Path] = set()
        prefix = f"{lower}/"
        for path in paths:
            if str(path).startswith(prefix):
                relative = path.relative_to(lower)
                with suppress(FileNotFoundError):  # Another process has deleted it.
                    folder = relative if path.is_dir() else relative.parent
                    (upper / folder).mkdir(parents=True, exist_ok=True)
                    folders.update([folder, *folder.parents][:-1])
                    self.copy_file(path, upper / relative)
        for folder in sorted(folders, reverse=True):
            with suppress(FileNotFoundError):
                copy_access(lower / folder, upper / folder)
