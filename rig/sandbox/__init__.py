"""Keeps a run from changing the user's files. The kernel enforces this, so it holds for native code too.

It guards against a script's ordinary writes. It is no defence against code that tries to get out.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, get_args

from rig.errors import CannotStart
from rig.sandbox import landlock, overlay
from rig.sandbox.trackers import OFFLINE, REMOTE

__all__ = ["OFFLINE", "Method", "enter", "find", "remove"]

Method = Literal["overlay", "landlock"]

_TRIAL = """
import sys
from pathlib import Path
package, method, scratch, file = sys.argv[1:]
sys.path.append(package)
from rig.sandbox import enter
enter(method, Path(scratch), [])
try:
    Path(file).write_text("changed")
except PermissionError:
    if method == "overlay":
        raise
"""


def find() -> Method | None:
    """The best method that works on this machine. Each is tried in a child process."""
    methods: tuple[Method, ...] = get_args(Method) if sys.platform == "linux" else ()
    return next((method for method in methods if _works(method)), None)


def enter(method: Method, scratch: Path, writable: Sequence[Path]) -> None:
    """From now on, this process and its descendants change real files only under `writable`.

    With "overlay", other writes go to a private copy. With "landlock", they fail. `scratch` is an empty folder, which
    the caller gives to `remove` after the run. After `CannotStart`, nothing is protected, and the process must exit.
    It also removes the trackers' variables that `OFFLINE` cannot override.
    """
    try:
        # The kernel would restrict only the calling thread.
        if (threads := len(list(Path("/proc/self/task").iterdir()))) > 1:
            raise OSError(f"the process has {threads} threads, and must have one")
        restrict = {"overlay": overlay.enter, "landlock": landlock.enter}[method]
        restrict(scratch.resolve(strict=True), [path.resolve(strict=True) for path in writable])
    except OSError as error:
        raise CannotStart(f"Cannot protect your files with {method}: {error}") from error
    for name in REMOTE:
        os.environ.pop(name, None)


def remove(scratch: Path) -> None:
    """Delete `scratch`. Call it outside the sandbox, after the run's processes have ended."""
    # Folders can have any mode: the kernel gives an overlay's work folder mode 000.
    scratch.chmod(0o700)
    for entry in list(os.scandir(scratch)):
        if entry.is_dir(follow_symlinks=False):
            remove(Path(entry))
        else:
            Path(entry).unlink()
    scratch.rmdir()


def _works(method: Method) -> bool:
    folder = Path(tempfile.mkdtemp(prefix="rig-sandbox-"))
    try:
        scratch, file = folder / "scratch", folder / "files" / "file"
        scratch.mkdir()
        file.parent.mkdir()
        file.write_text("real")
        command: list[str | Path] = [
            sys.executable,
            "-I",
            "-S",
            "-c",
            _TRIAL,
            Path(__file__).parents[2],
            method,
            scratch,
            file,
        ]
        trial = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=30, check=False)
        return trial.returncode == 0 and file.read_text() == "real"
    except subprocess.TimeoutExpired:  # A network file system does not answer.
        return False
    finally:
        remove(folder)
