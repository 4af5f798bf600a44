"""The finding codes. `catalogue/FAMILY.toml` declares each in a table `[SEVERITY.NAME]`, with the fields of `Entry`.

`cases_from.NAME = [CASE, ...]` adds cases of another code in the same file.
"""

import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import convert

from rig.store.report import Severity


@dataclass(frozen=True)
class Code:
    """A kind of finding. Its name has the form `family.name`."""

    name: str
    severity: Severity
    cause: str
    remedy: str

    @property
    def family(self) -> str:
        return self.name.partition(".")[0]


@dataclass(frozen=True)
class CausedBy:
    """A finding follows from the first error that was found before it, and whose code matches one of `codes`."""

    codes: tuple[str, ...] = ()
    warnings: bool = False  # a warning can be the cause too
    same_tensor: bool = False
    by_step: bool = False  # the cause may be found later, if it belongs to the same step or an earlier one


@dataclass(frozen=True)
class Entry(Code):
    cases: dict[str, str] = field(default_factory=dict)
    """Remedies for particular causes, each under the words that introduce it."""
    no_verdict: bool = False
    """The run says nothing about the training, so it cannot pass."""
    raised: bool = False
    """Its findings are errors. `severity` is public, and stays as it was released."""
    may_silence: bool = False
    """`silence` also applies where it is an error."""
    caused_by: CausedBy = CausedBy()
    confirms: tuple[str, ...] = ()
    """Warnings with these codes follow from this finding, unless they have another cause."""

    @property
    def level(self) -> Severity:
        return "error" if self.raised else self.severity

    @property
    def fix(self) -> str:
        return " ".join([self.remedy, *(f"{case}: {remedy}" for case, remedy in self.cases.items())])

    def fix_for(self, tensor: str | None, case: str | None = None) -> str:
        """The remedy, with NAME and ATTR replaced by the tensor's name in the model and in its own module."""
        remedy = self.remedy if case is None else self.cases[case]
        if tensor is None:
            return remedy
        path, bracket, subscript = tensor.partition("[")
        names = {"NAME": tensor, "ATTR": path.rpartition(".")[2] + bracket + subscript}
        return re.sub(r"\b(NAME|ATTR)\b", lambda match: names[match[0]], remedy)


def _read_catalogue() -> Iterator[Entry]:
    for path in sorted(Path(__file__).with_name("catalogue").glob("*.toml")):
        sections = tomllib.loads(path.read_text(encoding="utf-8"))
        family = {name: fields for entries in sections.values() for name, fields in entries.items()}
        for kind, entries in sections.items():
            level = {"severity": "warning", "no_verdict": True} if kind == "no-verdict" else {"severity": kind}
            for name, fields in entries.items():
                sources = fields.get("cases_from", {}).items()
                shared = {case: family[other]["cases"][case] for other, cases in sources for case in cases}
                cases = fields.get("cases", {}) | shared
                yield convert({"name": f"{path.stem}.{name}", **level, **fields, "cases": cases}, Entry)


CODES = {code.name: code for code in _read_catalogue()}
