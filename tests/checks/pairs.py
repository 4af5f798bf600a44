"""Makes two tests from one function: a stored run that gets a finding, and the nearest run that does not."""

from dataclasses import dataclass

import pytest

from rig.report.codes import CODES

ANY = object()
PAIRED = set()  # the codes that have a pair


@dataclass
class Found:
    """What a finding must hold. `severity` defaults to the code's usual one, and `remedy` to its general remedy."""

    code: str
    tensor: str | None = None
    step: int | None = ANY
    ranks: list[int] = ANY
    severity: str | None = None
    remedy: str | None = None
    says: str = ""

    @property
    def key(self):
        return self.severity or CODES[self.code].severity, self.code, self.tensor

    def check(self, finding):
        assert (finding.severity, finding.code, finding.tensor) == self.key
        assert self.step in (ANY, finding.step)
        assert self.ranks in (ANY, finding.ranks)
        assert self.says in finding.message
        assert finding.fix == CODES[self.code].fix_for(self.tensor, self.remedy)


def expect(report, *roots, leads_to=None):
    """The report has exactly these root causes in this order, and the verdict that follows from them.

    `leads_to` has the codes of the findings that follow from the first.
    """
    try:
        found = [each for each in report.findings if each.caused_by is None]
        assert [(each.severity, each.code, each.tensor) for each in found] == [root.key for root in roots]
        for root, finding in zip(roots, found, strict=True):
            root.check(finding)
        if leads_to is not None:
            assert {each.code for each in report.findings if each.caused_by == found[0].id} == set(leads_to)
        errors = [root.code for root in roots if root.key[0] == "error"]
        undecided = any(CODES[root.code].no_verdict for root in roots)
        assert (report.verdict, report.exit_code) == (
            ("fail", 1) if errors else ("incomplete", 3) if undecided else ("pass", 0)
        )
        assert all(report.checks[code.partition(".")[0]].status == "failed" for code in errors)
    except AssertionError:
        print(*report.findings, sep="\n")
        raise


def pair(*roots, leads_to=(), otherwise=()):
    """Decorates `build(faulty)`, which returns a Run. `otherwise` has the root causes of the near miss."""
    assert roots[0].key not in [each.key for each in otherwise]
    PAIRED.update({roots[0].code, *leads_to} - {each.code for each in otherwise})

    def decorate(build):
        @pytest.mark.parametrize("faulty", [True, False], ids=["fires", "near miss"])
        def test(faulty):
            report = build(faulty).judge()
            if faulty:
                expect(report, *roots, leads_to=leads_to)
            else:
                expect(report, *otherwise)

        return test

    return decorate


def skipped(report, family):
    """What the family did not check, and why, as one text."""
    return "\n".join(f"{each.what}: {each.reason}" for each in report.checks[family].skipped)
