"""A call to be made in another process, with the caller's folder, environment and `sys.path`."""

import os
import pickle
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Job:
    call: bytes
    """Pickled apart, so that only the child imports what its arguments need."""
    log: Path
    folder: Path
    environment: dict[str, str]
    path: list[str]
    argv: list[str]

    @classmethod
    def of(
        cls, function: str, *arguments: object, log: Path, argv: Sequence[str], environment: Mapping[str, str]
    ) -> "Job":
        """`function` is `module:name`, and returns an exit status."""
        folder = Path.cwd()
        path = [str(Path(entry).absolute()) for entry in sys.path]
        # The console script, unlike `python -m rig`, does not put the current folder on the path.
        path = path if str(folder) in path else [str(folder), *path]
        return cls(pickle.dumps((function, arguments)), log, folder, {**os.environ, **environment}, path, list(argv))
