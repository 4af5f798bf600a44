"""Composes a chosen file, and those in its defaults list, with Hydra's compose API."""

import copy
import json
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.version import VersionBase
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rig.config import group_file, interpolation, layers, limits
from rig.config.library import Library
from rig.config.request import check_key
from rig.errors import UsageError, prefixed

# Hydra would merge the workloads of all files into one. A key for each file keeps them separate for `layers.merge`.
_LAYER = "from file "


def load(group: str, name: str, library: Library) -> dict[str, Any]:
    """The values of one file of a group, with references unresolved."""
    chosen = library.require(group, name)
    _check_includes(f"{group}/{name}", chosen, library)
    overrides = [
        f"hydra.searchpath=['{LibrarySource.address(library)}']",
        f"+{group}={json.dumps(name, ensure_ascii=False)}",
    ]
    try:
        with _own_hydra():
            composed = hydra.compose(overrides=overrides)
    except UsageError:
        raise
    except MissingConfigException as error:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        raise UsageError(f"{chosen}, defaults list: {library.not_found(group or 'file', name)}") from None
    except RecursionError:
        raise UsageError(
            f"{chosen}: its values and packages are nested too deeply, or a ${{...}} in a defaults list makes a file "
            "include itself."
        ) from None
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        raise UsageError(f"{chosen}: {' '.join(str(error).split())}") from None
    values: dict[str, Any] = _fold(OmegaConf.to_container(composed))
    for key in values:
        try:
            check_key(key)
        except UsageError as error:
            raise UsageError(f"{chosen}: {error} Does a file lack `# @package _global_`?") from None
    return values


def _check_includes(config_path: str, chosen: Path, library: Library) -> None:
    """Hydra has no limit, and a cycle overflows its stack. It merges a file as often as the file is included."""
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
            names = [each for entry in entries for each in _included_names(entry, posixpath.dirname(name))]
            found = ((each, library.find(each)) for each in names[: limits.MAX_FILES])
            included[name] = [(each, file) for each, file in found if file is not None]  # Hydra reports the others
        for each, file in included[name]:
            visit(each, file, (*above, path))

    visit(config_path, chosen, ())


def _included_names(entry: Any, group: str) -> Iterator[str]:
    """The paths in `NAME@package` or `{optional GROUP@package: NAME or a list}`. Relative ones are in `group`."""
    if isinstance(entry, str):
        yield posixpath.join(group, entry.partition("@")[0]).strip("/")
    for key, value in entry.items() if isinstance(entry, dict) else ():
        folder = str(key).rpartition(" ")[2].partition("@")[0]
        for name in value if isinstance(value, list) else [value]:
            yield posixpath.join(group, folder, str(name)).strip("/")


def _fold(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    folded: dict[str, Any] = {}
    for key, value in node.items():
        folded = layers.merge(folded, value if str(key).startswith(_LAYER) else {key: _fold(value)})
    return folded


@contextmanager
def _own_hydra() -> Iterator[None]:
    """Hydra's state is global, and the caller's program may be using it."""
    shared, version, job = GlobalHydra.instance(), VersionBase.instance(), JobRuntime()
    before = shared.hydra, version.version_base, job.conf
    shared.clear()
    job.conf = copy.deepcopy(job.conf)
    try:
        Plugins.instance().register(LibrarySource)
        hydra.initialize(config_path=None, job_name="rig", version_base="1.3")
        yield
    finally:
        shared.hydra, version.version_base, job.conf = before


class LibrarySource(ConfigSource):
    """Gives Hydra a `Library`'s files as the rig reads them."""

    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path)
        self.library = Library(json.loads(bytes.fromhex(self.path)))

    @staticmethod
    def scheme() -> str:
        return "rig"

    @classmethod
    def address(cls, library: Library) -> str:
        # In hexadecimal, no folder name can break the override grammar or interpolation.
        return f"{cls.scheme()}://{json.dumps(list(map(str, library.config_dirs))).encode().hex()}"

    def load_config(self, config_path: str) -> ConfigResult:
        group, _, name = config_path.strip("/").rpartition("/")
        top_group = group.partition("/")[0]
        file = group_file.read(self.library.require(group, name), top_group)
        content = dict(file.content)
        defaults = {"defaults": content.pop("defaults")} if "defaults" in content else {}
        try:
            with prefixed(f"{file.path}: "):
                interpolation.check_references(file.content)
            OmegaConf.create(content)
        except OmegaConfBaseException as error:
            raise UsageError(f"{file.path}: {interpolation.describe(error)}") from None
        if file.package != group_file.GLOBAL and top_group == "workload":
            content = {_LAYER + config_path: content}
        elif file.package == group_file.GLOBAL and "workload" in content:
            content["workload"] = {_LAYER + config_path: content["workload"]}
        config = OmegaConf.create(defaults | content)
        return ConfigResult(self.provider, str(file.path), config, header={"package": file.package})

    def is_group(self, config_path: str) -> bool:
        return self.library.is_group(config_path)

    def is_config(self, config_path: str) -> bool:
        return self.library.find(config_path) is not None

    def available(self) -> bool:
        return True

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return [] if results_filter == ObjectType.GROUP else self.library.names(config_path)
