"""The settings that scenarios, watched scripts and the pytest marker share."""

import os
from pathlib import Path

from rig.errors import UsageError


def families(key: str, value: object) -> list[str]:
    """From a list, or from names with commas between them. The registry of checks knows which ones exist."""
    entries = [] if value is None else value if isinstance(value, list) else [value]
    return list(dict.fromkeys(name.strip().lower() for entry in entries for name in str(entry).split(",")))


def modules(key: str, value: object) -> list[str]:
    """Paths become absolute, since a script or a Slurm job may change its directory."""
    entries = [] if value is None else value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(entry, str | os.PathLike) and str(entry).strip() for entry in entries):
        raise UsageError(f"{key} must be a list of modules (dotted names or .py paths), but is {value!r}.")
    names = [str(entry).strip() for entry in entries]
    return [str(Path(name).expanduser().absolute()) if name.endswith(".py") else name for name in names]
