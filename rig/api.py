"""`rig.run`."""

import sys
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any

import cloudpickle

from rig.config.compose import from_keywords
from rig.errors import UsageError
from rig.launch.fork import pickling
from rig.launch.plans import Instance
from rig.launch.workload import Caller, validate
from rig.report.model import Report
from rig.search import local
from rig.search.sweeps import submitting


def run(workload: Any = None, **keys: Any) -> Report:
    """Train a Workload in fresh processes, check it, and return the report.

    The keywords are the keys of the command line, such as `strategy`, `world_size` and `out`. In place of an
    instance, give `scenario="name"` or `workload={"_target_": "module.Class", ...}`. Bad input raises
    `rig.UsageError`; a fault in the training does not raise, but `report.raise_on_failure()` does.
    """
    if workload is None or isinstance(workload, dict | str):
        keys = keys if workload is None else {**keys, "workload": workload}
        config, instance = from_keywords(keys, has_workload=False), None
    else:
        config, instance = from_keywords(keys, has_workload=True), _pack(workload)
    if config.launcher == "slurm":
        validate(config)
        return submitting.run_one(config, instance, progress=True)
    return local.run(config, instance, Caller(progress=True, embedded=True))


def _pack(workload: Any) -> Instance:
    from rig.training.workload import Workload

    if not isinstance(workload, Workload):
        given = f"the class {workload.__name__}" if isinstance(workload, type) else f"a {type(workload).__name__}"
        raise UsageError(f"workload: rig.run takes an instance of a subclass of rig.Workload, and got {given}.")
    kind = type(workload)
    modules = {sys.modules[base.__module__] for base in kind.__mro__ if base.__module__ in sys.modules}
    # Its model may come from a conftest file or another test module. pytest marks those as it rewrites them.
    modules |= {module for module in list(sys.modules.values()) if _is_pytests(module)}
    registered = cloudpickle.list_registry_pickle_by_value()
    by_value = [each for each in modules if not _is_importable(each) and each.__name__ not in registered]
    for each in by_value:
        cloudpickle.register_pickle_by_value(each)
    try:
        return Instance(f"{kind.__module__}.{kind.__name__}".removeprefix("__main__."), pickling.dumps(workload))
    except Exception as error:
        raise UsageError(
            f"workload: it cannot be sent to the ranks: {error}. Open files, locks and the like belong in its methods."
        ) from error
    finally:
        for each in by_value:
            cloudpickle.unregister_pickle_by_value(each)


def _is_pytests(module: object) -> bool:
    return type(module) is ModuleType and "@pytest_ar" in vars(module)


def _is_importable(module: ModuleType) -> bool:
    """Whether a fresh process finds this same module. One that was loaded by its path, as by pytest, it may not."""
    top, *rest = module.__name__.split(".")
    if top in ("__main__", "rig") or top in sys.stdlib_module_names:
        return True
    finders = (each for each in sys.meta_path if not type(each).__module__.startswith("_pytest."))
    spec = next(filter(None, (finder.find_spec(top, None) for finder in finders if hasattr(finder, "find_spec"))), None)
    for name in rest:
        locations = spec and spec.submodule_search_locations
        spec = PathFinder.find_spec(name, list(locations)) if locations else None
    return spec is not None and spec.origin == getattr(module, "__file__", None)
