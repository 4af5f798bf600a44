"""The finding codes, read from `catalogue/FAMILY.toml`: the one source for findings, `rig explain` and the docs."""

import re
import tomllib
from dataclasses import dataclass, field
from importlib.resources import files

from rig.report.model import Severity

FAMILIES = ("placement", "gradient", "reduction", "step", "data", "parity", "run")


@dataclass(frozen=True)
class Code:
    name: str
    severity: Severity
    cause: str
    remedy: str
    cases: dict[str, str] = field(default_factory=dict)
    """Remedies for particular causes, each under the words that introduce it."""
    no_verdict: bool = False
    """The run says nothing about the training, so it cannot pass."""

    @property
    def fix(self) -> str:
        return " ".join([self.remedy, *(f"{case}: {remedy}" for case, remedy in self.cases.items())])

    def fix_for(self, tensor: str | None, case: str | None = None) -> str:
        """The remedy, with NAME and ATTR spelt out as the tensor's name in the model and in its own module."""
        remedy = self.remedy if case is None else self.cases[case]
        if tensor is None:
            return remedy
        path, bracket, subscript = tensor.partition("[")
        names = {"NAME": tensor, "ATTR": path.rpartition(".")[2] + bracket + subscript}
        return re.sub(r"\b(NAME|ATTR)\b", lambda match: names[match[0]], remedy)


def _load() -> dict[str, Code]:
    codes = {}
    for family in FAMILIES:
        file = files("rig.report") / "catalogue" / f"{family}.toml"
        for name, entry in tomllib.loads(file.read_text(encoding="utf-8")).items():
            codes[f"{family}.{name}"] = Code(f"{family}.{name}", **entry)
    return codes


CODES = _load()
