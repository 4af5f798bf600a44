"""Every fault gets its one finding, and every remedy that the rig gives mends it."""

import pytest

from corpus import score
from rig.report.codes import CODES
from tests.faults import data, gradient, hidden, parity, placement, runs, scripts, step  # noqa: F401 (they register cases)
from tests.faults.cases import CASES, SCRIPTS
from tests.toys import roots

# Their remedies are to read a log, to run again or to mend another finding. tests/launch covers the codes.
NOT_A_CHANGE_TO_THE_MODEL = {
    "parity.runs-differ",  # this and the next compare two recordings: tests/cli/test_diff.py
    "parity.setup-differs",
    "step.state-split",  # this and the next need TorchRec: tests/hooks/test_torchrec.py
    "step.wrong-update",
    "run.collective-mismatch",
    "run.aborted-at-exit",
    "run.crash",
    "run.raised",
    "run.died",
    "run.peer-lost",
    "run.approximated",
    "run.killed",
    "run.evidence-missing",
    "run.rig-failed",
    "run.check-failed",
    "run.not-checked",
    "run.ended-early",
}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_fault_is_named_and_its_fix_works(case, run):
    if case.gone and case.gone():
        pytest.skip("this torch does not have the fault")
    faulty = run(case.build(fixed=False), **{"device": "virtual", **case.keys})
    assert roots(faulty) == [(case.severity, case.code, case.tensor)], str(faulty)
    finding = next(each for each in faulty.findings if each.code == case.code)
    assert case.says in finding.message
    assert finding.fix == CODES[case.code].fix_for(case.tensor, case.remedy)
    assert faulty.exit_code == (1 if case.severity == "error" else 3 if CODES[case.code].no_verdict else 0)

    fixed = run(case.build(fixed=True), **{"device": "virtual", **case.keys, **case.fixed_keys})
    assert (fixed.verdict, [root for root in roots(fixed) if root[0] != "note"]) == ("pass", []), str(fixed)


def test_every_remedy_has_a_case():
    remedies = {(name, case) for name, code in CODES.items() for case in (None, *code.cases)}
    tried = {(case.code, case.remedy) for case in CASES + SCRIPTS}
    # Only a script can get some remedies. `make corpus` requires them, and that the script's fixed twin passes.
    tried |= {(each["code"], each["case"]) for label in score.FAULTS.values() if (each := label.get("remedy"))}
    assert tried <= remedies
    assert {name for name, _ in remedies - tried} == NOT_A_CHANGE_TO_THE_MODEL
