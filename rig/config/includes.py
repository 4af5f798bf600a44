"""Checks a file's defaults lists for cycles and size. Hydra has no limit, and a cycle overflows its stack."""

import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rig.config import group_file, limits
from rig.config.library import Library
from rig.errors import UsageError


def check(config_path: str, chosen: Path, library: Library) -> None:
    """Each inclusion counts, since Hydra merges a file as often as it is included."""
    included: dict[str, list[tuple[str, Path]]] = {}
    files = size = 0

    def visit(name: str, path: Path, above: tuple[Path, ...]) -> None:
        nonlocal files, size
        if path in above:
            cycle = " -> ".join(each.name for each in (*above[above.index(path) :], path))
            raise UsageError(f"{chosen}: a file includes itself through a defaults list: {cycle}.")
        files, size = files + 1, size + (path.stat().st_size if path.exists() else 0)
        if files > limits.MAX_FILES:
            raise UsageError(
                f"{chosen}: its defaults lists include files more than {limits.MAX_FILES} times, which is the limit."
            )
        if above and size > limits.MAX_BYTES:
            raise UsageError(
                f"{chosen}: with {path.name} and the other files of its defaults lists, it is larger than "
                f"{limits.MAX_BYTES >> 20} MiB, which is the limit."
            )
        if name not in included:
            entries = group_file.read(path, name.partition("/")[0]).content.get("defaults", [])
            if len(entries) > limits.MAX_FILES:
                raise UsageError(f"{path}: its defaults list is longer than the limit of {limits.MAX_FILES} entries.")
            names = [each for entry in entries for each in _names(entry, posixpath.dirname(name))]
            found = ((each, library.find(each)) for each in names[: limits.MAX_FILES])
            included[name] = [(each, file) for each, file in found if file is not None]  # Hydra reports the others
        for each, file in included[name]:
            visit(each, file, (*above, path))

    visit(config_path, chosen, ())


def _names(entry: Any, group: str) -> Iterator[str]:
    """The paths in `NAME@package` or `{optional GROUP@package: NAME or a list}`. Relative ones are in `group`."""
    if isinstance(entry, str):
        yield posixpath.join(group, entry.partition("@")[0]).strip("/")
    for key, value in entry.items() if isinstance(entry, dict) else ():
        folder = str(key).rpartition(" ")[2].partition("@")[0]
        for name in value if isinstance(value, list) else [value]:
            yield posixpath.join(group, folder, str(name)).strip("/")
