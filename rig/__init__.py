"""Tells whether a PyTorch model with sparse parts trains correctly on many GPUs. docs/api.md lists what is public.

PYTEST_DONT_REWRITE: or pytest warns whenever this package, which holds a plugin, was imported before it started.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rig.api import run
    from rig.checks.own.interface import Check, StepView
    from rig.errors import RunFailed, UsageError
    from rig.report.codes import Code
    from rig.report.model import Report
    from rig.store.report import Finding
    from rig.testing.assertions import assert_close, assert_placement, assert_same_across_ranks
    from rig.training.workload import Workload
    from rig.watching import watch

__all__ = [
    "Check",
    "Code",
    "Finding",
    "Report",
    "RunFailed",
    "StepView",
    "UsageError",
    "Workload",
    "assert_close",
    "assert_placement",
    "assert_same_across_ranks",
    "run",
    "watch",
]

# Loaded on first use, so that `import rig` imports neither torch nor Hydra.
_HOMES = {
    "Check": "rig.checks.own.interface",
    "Code": "rig.report.codes",
    "Finding": "rig.store.report",
    "Report": "rig.report.model",
    "RunFailed": "rig.errors",
    "StepView": "rig.checks.own.interface",
    "UsageError": "rig.errors",
    "Workload": "rig.training.workload",
    "assert_close": "rig.testing.assertions",
    "assert_placement": "rig.testing.assertions",
    "assert_same_across_ranks": "rig.testing.assertions",
    "run": "rig.api",
    "watch": "rig.watching",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rig' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
