"""Tells whether a PyTorch model with sparse parts trains correctly on many GPUs. Only `__all__` is public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rig.api import run
    from rig.errors import RunFailed, UsageError
    from rig.report.model import Finding, Report
    from rig.training.workload import Workload

__all__ = ["Finding", "Report", "RunFailed", "UsageError", "Workload", "run"]

# Loaded on first use, so that `import rig` imports neither torch nor Hydra.
_HOMES = {
    "Finding": "rig.report.model",
    "Report": "rig.report.model",
    "RunFailed": "rig.errors",
    "UsageError": "rig.errors",
    "Workload": "rig.training.workload",
    "run": "rig.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rig' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
