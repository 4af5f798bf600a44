"""Turns a `_target_`, or a pickled instance, into a Workload."""

import inspect
import sys
from typing import Any

import cloudpickle
from hydra.utils import get_object, instantiate

from rig.config.spelling import nearest
from rig.errors import UsageError
from rig.training.workload import Workload


def load(workload: dict[str, Any] | bytes) -> Workload:
    if isinstance(workload, bytes):
        try:
            return _require_workload(cloudpickle.loads(workload), "the workload")
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            raise UsageError(f"workload: it cannot be rebuilt in a rank's process: {_reason(error)}") from error
    name = workload["_target_"]
    target = _import(name)
    if not callable(target) or (isinstance(target, type) and not issubclass(target, Workload)):
        raise UsageError(f"workload._target_: {name} is not a subclass of rig.Workload.{_list_workloads(name)}")
    if inspect.isabstract(target):
        missing = ", ".join(sorted(target.__abstractmethods__))
        raise UsageError(f"workload._target_: {name} must define {missing}.")
    _check_arguments(name, target, [key for key in workload if not (key.startswith("_") and key.endswith("_"))])
    try:
        built = instantiate({"_convert_": "all", **workload})
    except (Exception, SystemExit) as error:
        raise UsageError(f"workload: {name} cannot be built: {_reason(error)}") from error
    return _require_workload(built, f"what {name} returns")


def _import(name: str) -> Any:
    try:
        return get_object(name)
    except SystemExit as error:
        raise UsageError(
            f"workload._target_: importing {name} exits with status {error.code}. Its module sees an empty command "
            "line; if it parses one, give the arguments defaults."
        ) from error
    except Exception as error:
        raise UsageError(
            f"workload._target_: {name} does not import: {_reason(error)}.{_list_workloads(name)} "
            "It takes the form module.Class, with the module installed or in the current folder."
        ) from error


def _list_workloads(name: str) -> str:
    module = sys.modules.get(name.rpartition(".")[0])
    classes = {key: value for key, value in vars(module).items() if isinstance(value, type)} if module else {}
    found = [key for key, value in classes.items() if issubclass(value, Workload) and value is not Workload]
    return f" Workloads in that module: {', '.join(found)}." if found else ""


def _check_arguments(name: str, target: Any, given: list[str]) -> None:
    try:
        parameters = inspect.signature(target).parameters
    except (TypeError, ValueError):
        return
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    for key in given:
        if key not in parameters:
            hint = f" Did you mean workload.{guess}?" if (guess := nearest(key, parameters)) else ""
            valid = ", ".join(parameters) or "none"
            raise UsageError(f"workload.{key}: {name} has no such argument.{hint} Its arguments: {valid}.")


def _require_workload(candidate: Any, what: str) -> Workload:
    if not isinstance(candidate, Workload):
        raise UsageError(f"workload: {what} is a {type(candidate).__name__}, not a rig.Workload.")
    return candidate


def _reason(error: BaseException) -> str:
    """The root cause, without Hydra's wrapping."""
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip().rstrip('.')}"
