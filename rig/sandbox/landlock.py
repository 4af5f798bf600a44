"""Makes writes to the user's files fail, with Landlock. It needs no privilege and no namespace.

Landlock cannot stop a change of a file's mode, owner, times or extended attributes. It also cannot tell the user's
files in /dev/shm from the run's shared memory, so those can be changed and deleted.
"""

import os
import struct
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from rig.sandbox.libc import call

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH, _NO_NEW_PRIVILEGES = 1, 1, 38
_WRITE_FILE, _REMOVE_FILE, _MAKE_FILE, _TRUNCATE = 1 << 1, 1 << 5, 1 << 8, 1 << 14
_WRITE = _WRITE_FILE | _TRUNCATE
# Bits 4 to 13 are the rights to remove, make and move each type of file.
_CHANGE = _WRITE | sum(1 << bit for bit in range(4, 14))
_SHARED_MEMORY = Path("/dev/shm")

# The caches of models (HF_HOME, TORCH_HOME, XDG_CACHE_HOME) stay, or the run would download its models again.
_CACHES = (
    "CUDA_CACHE_PATH",
    "HF_DATASETS_CACHE",
    "HF_MODULES_CACHE",
    "MPLCONFIGDIR",
    "NUMBA_CACHE_DIR",
    "PYTORCH_KERNEL_CACHE_PATH",
    "TORCHINDUCTOR_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "TRITON_CACHE_DIR",
)


def enter(scratch: Path, writable: Sequence[Path]) -> None:
    if (version := _version()) < 3:
        raise OSError(f"version {version} of Landlock cannot stop the truncation of a file. Linux 6.2 has version 3")
    if Path.cwd().is_relative_to(_SHARED_MEMORY.resolve()):
        raise OSError(f"the working directory is in {_SHARED_MEMORY}, which must stay writable for shared memory")
    rights = {Path(name): _WRITE for name in ("/dev", "/proc", "/sys")}
    rights[_SHARED_MEMORY] = _WRITE | _MAKE_FILE | _REMOVE_FILE
    rights |= {path: _CHANGE if path.is_dir() else _WRITE for path in [scratch, *writable]}
    _restrict({path: allowed for path, allowed in rights.items() if path.exists()})
    _move_temporary_files(scratch)


def _version() -> int:
    return call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION, doing="asking for the version of Landlock")


def _restrict(rights: dict[Path, int]) -> None:
    ruleset = call("syscall", _CREATE_RULESET, struct.pack("Q", _CHANGE), 8, 0, doing="creating the rules")
    for path, allowed in rights.items():
        descriptor = os.open(path, os.O_PATH)
        rule = struct.pack("=Qi", allowed, descriptor)
        call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0, doing=f"allowing writes to {path}")
        os.close(descriptor)
    call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0, doing="giving up new privileges")
    call("syscall", _RESTRICT_SELF, ruleset, 0, doing="applying the rules")
    os.close(ruleset)


def _move_temporary_files(scratch: Path) -> None:
    # TMPDIR stays short, since the path of a socket has at most 107 bytes.
    os.environ["TMPDIR"] = str(scratch)
    for name in _CACHES:
        (scratch / name).mkdir()
        os.environ[name] = str(scratch / name)
    # Both modules remember the folder that they used before the fork.
    tempfile.tempdir = None
    if process := sys.modules.get("multiprocessing.process"):
        process.current_process()._config.pop("tempdir", None)
