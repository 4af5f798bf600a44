"""From a command line or keywords to a `Config`, and back to YAML. All bad input is a `UsageError`.

Hydra and OmegaConf are imported where they are needed, since `rig.run` without a scenario needs neither.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rig.config import group_file, interpolation, layers, limits
from rig.config import keywords as keyword_parser
from rig.config.library import BUILT_IN, Library
from rig.config.request import Request
from rig.config.schema import Config
from rig.config.spelling import nearest, unknown
from rig.config.validation import validate
from rig.errors import UsageError, prefixed

DEFAULTS_FILE = BUILT_IN / "config.yaml"


def compose(overrides: Sequence[str], config_dirs: Sequence[Path] = ()) -> Config:
    """The config of a command line."""
    return compose_in(Library(config_dirs), overrides)


def compose_in(library: Library, overrides: Sequence[str]) -> Config:
    request = _parse(overrides, library)
    config = _resolve(_merge(request), request)
    _require_target(
        config,
        "Type `python -m rig +scenario=spmm_dp` for a scenario (`python -m rig list` shows them all), "
        "or `python -m rig workload._target_=my_model.MyWorkload` for a rig.Workload of your own.",
    )
    return config


def from_keywords(keywords: Mapping[str, Any], *, has_workload: bool) -> Config:
    """The config of a call to `rig.run`. With `has_workload`, the caller's instance replaces the scenario's."""
    request = keyword_parser.parse(keywords)
    if has_workload and "workload" in request.explicit:
        raise UsageError("workload is given twice, as an instance and as a keyword. Keep one.")
    config = _resolve(_merge(request), request, keep_workload=not has_workload)
    if not has_workload:
        _require_target(config, "Pass a rig.Workload, scenario='NAME' or workload={'_target_': 'my_model.MyWorkload'}.")
    return config


def with_world_size(config: Config, world_size: int) -> Config:
    """The config under a launch that has started this many ranks. A workload's `${world_size}` is updated too."""
    config = replace(config, world_size=world_size)
    if config.unresolved_workload is None:
        return config
    values = interpolation.escape(config.values()) | {"workload": config.unresolved_workload}
    return replace(config, workload=interpolation.resolve(values)["workload"])


def to_yaml(config: Config) -> str:
    """The resolved config as a scenario file. `out` is null, since a folder holds only one run."""
    return f"# @package {group_file.GLOBAL}\n{_dump(interpolation.escape(config.values() | {'out': None}))}"


def preview(
    overrides: Sequence[str], config_dirs: Sequence[Path] = (), *, resolve: bool = False, package: str | None = None
) -> str:
    """What `--cfg job` prints. It is validated as a run's config is, but need not name a workload."""
    request = _parse(overrides, Library(config_dirs))
    values = _merge(request)
    node: Any = _resolve(values, request).values()
    if not resolve:
        node |= {key: value for key, value in values.items() if interpolation.has_reference(value)}
    if package in (None, group_file.GLOBAL):
        return _dump(interpolation.escape(node) if resolve else node)
    for name in str(package).split("."):
        if not isinstance(node, dict) or name not in node:
            raise UsageError(f"--package: {unknown('key', name, map(str, node) if isinstance(node, dict) else ())}")
        node = node[name]
    if not isinstance(node, dict | list):
        return f"{node if isinstance(node, str) else json.dumps(node)}\n"
    header = f"# @package {package}\n" if isinstance(node, dict) else ""
    return header + _dump(interpolation.escape(node) if resolve else node)


def scenarios(config_dirs: Sequence[Path] = ()) -> dict[str, str]:
    """The description of each scenario, by name."""
    library = Library(config_dirs)
    files = {name: group_file.read(library.require("scenario", name), "scenario") for name in library.names("scenario")}
    return {name: " ".join(str(file.content.get("description") or "").split()) for name, file in files.items()}


def _parse(overrides: Sequence[str], library: Library) -> Request:
    from rig.config import command_line

    return command_line.parse(list(overrides), library)


def _merge(request: Request) -> dict[str, Any]:
    """The defaults, then the scenario, then other groups' files, then the caller's own values."""
    values, loaded = Config().values(), request.library.loaded
    for group in sorted(request.choices, key=lambda group: group != "scenario"):
        from rig.config import groups

        if group == "workload":
            values["workload"] = {}
        if (path := f"{group}/{request.choices[group]}") not in loaded:
            loaded[path] = groups.load(group, request.choices[group], request.library)
        values = layers.merge(values, loaded[path])
    return layers.apply(values, request.assignments)


def _resolve(values: dict[str, Any], request: Request, *, keep_workload: bool = True) -> Config:
    sources = [str(request.library.require(group, name)) for group, name in request.choices.items()]
    with prefixed(" and ".join(sources + ["the overrides"] * bool(request.assignments)) + ": ", limits.Exceeded):
        if limits.size_of(values).depth > limits.MAX_DEPTH:
            raise limits.Exceeded(limits.TOO_DEEP)
        # Twice, so that a workload's `${world_size}` sees the value that the run will have.
        config = validate(interpolation.resolve(values) | {"workload": {}}, request.explicit)
        if keep_workload:
            validated = interpolation.escape(config.values()) | {"workload": values["workload"]}
            config = validate(interpolation.resolve(validated), request.explicit)
    folders = [argument for folder in request.library.config_dirs for argument in ("--config-dir", str(folder))]
    has_references = interpolation.has_reference(values["workload"])
    return replace(
        config,
        scenario=request.choices.get("scenario"),
        overrides=(*folders, *request.arguments),
        unresolved_workload=values["workload"] if keep_workload and has_references else None,
        out_is_timed="${now:" in str(values["out"]),
    )


def _require_target(config: Config, advice: str) -> None:
    if "_target_" in config.workload:
        return
    if misspelt := nearest("_target_", config.workload):
        raise UsageError(f"workload._target_ is not set. Is workload.{misspelt} a misspelling of it?")
    if config.scenario is not None:
        raise UsageError(
            f"scenario {config.scenario} does not set workload._target_. Set it, in the file or as an override, "
            "or give the file `defaults: [{/workload: NAME}, _self_]`."
        )
    raise UsageError(f"there is no workload to run: workload._target_ is not set. {advice}")


def _dump(node: Any) -> str:
    from omegaconf import OmegaConf

    return OmegaConf.to_yaml(node)
