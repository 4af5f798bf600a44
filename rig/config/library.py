"""Finds scenarios and the files of other config groups, in the user's folders and then the rig's own."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rig.config.spelling import unknown
from rig.errors import UsageError

BUILT_IN = Path(__file__).parent.parent / "configs"
SUFFIXES = (".yaml", ".yml")


def without_suffix(name: str) -> str:
    stem, dot, suffix = name.rpartition(".")
    return stem if dot + suffix.lower() in SUFFIXES else name


class Library:
    """The folders to search. Where two hold the same name, the first wins."""

    def __init__(self, config_dirs: Iterable[str | os.PathLike[str]] = ()) -> None:
        self.config_dirs = [Path(os.path.expanduser(folder)).absolute() for folder in config_dirs]  # noqa: PTH111
        for folder in self.config_dirs:
            if not os.path.isdir(folder):  # noqa: PTH112 - Path.is_dir raises on a name that is too long.
                raise UsageError(f"--config-dir {folder} is not a folder. Name the one that holds scenario/NAME.yaml.")
        self.folders = [*self.config_dirs, BUILT_IN]
        self.loaded: dict[str, Any] = {}  # so that all cells of a sweep see the same files, read once

    def is_group(self, group: str) -> bool:
        return any(os.path.isdir(folder / group) for folder in self.folders)  # noqa: PTH112

    def names(self, group: str) -> list[str]:
        return sorted({path.stem for folder in self.folders for path in _yaml_files(folder / group)})

    def find(self, config_path: str) -> Path | None:
        """The file for a path such as `scenario/spmm_dp`."""
        group, _, name = without_suffix(config_path).strip("/").rpartition("/")
        for folder in self.folders:
            found = [path for path in _yaml_files(folder / group) if path.stem == name]
            if len(found) > 1:
                raise UsageError(f"both {found[0]} and {found[1].name} exist. Remove or rename one.")
            if found:
                return found[0]
        return None

    def require(self, group: str, name: str) -> Path:
        path = self.find(f"{group}/{name}")
        if path is None:
            raise UsageError(self.not_found(group, name))
        return path

    def not_found(self, group: str, name: str) -> str:
        for folder in self.config_dirs:
            for path in _yaml_files(folder):
                if path.stem == name and folder.name == group:
                    return f"{group} {name!r} needs the folder above {group}/. Use --config-dir {folder.parent}."
                if path.stem == name:
                    return f"{group} {name!r} is in the wrong folder. Move {path} into {folder / group}."
        message = unknown(group, name, self.names(group))
        if group == "workload" and "." in name:
            return f"{message} For a class of your own, type workload._target_={name}"
        if "/" in name or not self.config_dirs:
            return f"{message} For a file of your own, DIR/{group}/NAME.yaml, add --config-dir DIR."
        return message


def _yaml_files(folder: Path) -> list[Path]:
    try:
        paths = sorted(folder.iterdir())
    except PermissionError as error:
        raise UsageError(f"cannot read {folder}: {error.strerror}.") from None
    except (OSError, ValueError):
        return []
    # Editors and macOS leave hidden files, such as `.#name.yaml` and `._name.yaml`.
    return [path for path in paths if path.suffix.lower() in SUFFIXES and not path.name.startswith(".")]
