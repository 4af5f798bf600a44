"""The register of faults. Each is a Workload whose `fixed` twin does what the rig's finding advises."""

from collections.abc import Callable
from dataclasses import dataclass

from rig.report.codes import CODES


@dataclass
class Case:
    workload: type
    code: str
    tensor: str | None
    remedy: str | None
    severity: str
    says: str
    keys: dict
    fixed_keys: dict
    attributes: dict
    gone: Callable[[], bool] | None  # whether this version of torch has mended the fault
    raises: type | tuple = ()

    @property
    def id(self):
        return "-".join([self.workload.__name__, *map(str, (self.keys | self.attributes).values())])

    def build(self, fixed):
        workload = self.workload(fixed)
        vars(workload).update(self.attributes)
        return workload


CASES = []


def fault(code, tensor, *, remedy=None, severity=None, says="", fixed_keys=None, attributes=None, gone=None, **keys):
    def register(workload):
        level = severity or CODES[code].severity
        CASES.append(Case(workload, code, tensor, remedy, level, says, keys, fixed_keys or {}, attributes or {}, gone))
        return workload

    return register


SCRIPTS = []


def script_fault(code, tensor=None, *, remedy=None, severity=None, says="", raises=()):
    """For a function of `fixed` that trains under `rig.watch`."""

    def register(function):
        level = severity or CODES[code].severity
        SCRIPTS.append(Case(function, code, tensor, remedy, level, says, {}, {}, {}, None, raises))
        return function

    return register
