"""Scores `rig watch` on this corpus: python corpus/score.py [--light] [NAME ...]. docs/scorecard.md has the rules."""

import json
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rig.checks.updates import updates_of
from rig.launch import verdicts
from rig.report.codes import CODES
from rig.store import reader
from rig.store.folder import RunFolder
from rig.store.report import Finding
from rig.store.run import load_plan
from rig.store.steps import Steps

_NO_CAUSE = ("run.crash", "run.peer-lost")
HERE = Path(__file__).parent
FAULTS: dict[str, dict[str, Any]] = {case["name"]: case for case in json.loads((HERE / "index.json").read_text())}
_LABELS = json.loads((HERE / "healthy.json").read_text())
HEALTHY: dict[str, dict[str, Any]] = {
    path.stem: {"flags": ["--nproc-per-node", "2"], "may": None, **_LABELS.get(path.stem, {})}
    for path in sorted((HERE / "healthy").glob("*.py"))
}


@dataclass
class Outcome:
    status: int
    findings: list[Finding]  # errors and warnings
    weights_differ: bool  # what a plain comparison of the ranks' weights after each update would say

    def __str__(self) -> str:
        return f"exit {self.status} {[(each.code, each.tensor, each.step) for each in self.findings[:3]]}"


def watch(script: Path, flags: list[str], *arguments: str, command: str = "watch") -> Outcome:
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copy(script, Path(scratch, "train.py"))  # so that its name cannot give the fault away
        folder = RunFolder(Path(scratch, "out"))
        start = [sys.executable, "-m", "rig", command, *flags, "--timeout", "20", "--out", str(folder.path)]
        status = subprocess.run([*start, copy, *arguments], cwd=scratch, capture_output=True, check=False).returncode
        findings = [each for each in verdicts.stored(folder).findings if each.severity != "note"]
        return Outcome(status, findings, _weights_differ(folder))


def faulty(name: str, *arguments: str, light: bool = False) -> Outcome:
    return watch(HERE / "faults" / f"{name}.py", FAULTS[name]["flags"] + ["--light"] * light, *arguments)


def healthy(name: str, light: bool = False) -> Outcome:
    return watch(HERE / "healthy" / f"{name}.py", HEALTHY[name]["flags"] + ["--light"] * light)


def diagnosis(name: str, broken: Outcome, fixed: Outcome) -> Finding | None:
    return first_new(FAULTS[name], broken, fixed)


def first_new(case: dict[str, Any], broken: Outcome, fixed: Outcome) -> Finding | None:
    """The first finding that the fixed twin lacks, if it names the culprit and comes within a step."""
    usual = {(each.code, each.tensor) for each in fixed.findings}
    new = (each for each in broken.findings if each.code not in _NO_CAUSE and (each.code, each.tensor) not in usual)
    if (first := next(new, None)) is None or broken.status not in ((0, 1) if case["kind"] == "silent" else (1,)):
        return None
    on_time = not case["step"] if first.step is None else first.step <= (case["step"] or 0) + 1
    return first if on_time and (case["culprit"] or "") in (first.tensor or "") else None


def shortfall(name: str, broken: Outcome) -> str | None:
    """What the label asks for beyond a diagnosis, if the report lacks it."""
    case = FAULTS[name]
    if case.get("severity") == "error" and broken.status != 1:
        return "the run did not fail"
    if remedy := case.get("remedy"):
        code, found = CODES[remedy["code"]], (each for each in broken.findings if each.code == remedy["code"])
        if not any(each.fix == code.fix_for(each.tensor, remedy["case"]) for each in found):
            return f"no {remedy['code']} has the remedy {remedy['case'] or 'for the general case'!r}"
    return None


def objection(outcome: Outcome, may: str | None = None) -> str | None:
    """What is wrong with the report on a healthy script."""
    if outcome.status:
        return None if (outcome.status, may) == (3, "have no verdict") else "ALARM"
    return "warned" if outcome.findings and may != "warn" else None


def _weights_differ(folder: RunFolder) -> bool:
    plan = load_plan(folder)
    journals = [reader.Journal(folder.rank(plan.attempt, r).journal, plan.run_id, r) for r in range(plan.ranks)]
    for step in Steps(journals):
        for by_rank in updates_of(step).values():
            if len({made[-1].after.weights for made in by_rank.values() if made[-1].after}) > 1:
                return True
    return False


def main(arguments: list[str]) -> int:
    names, light = [each for each in arguments if each != "--light"], "--light" in arguments
    if unknown := set(names) - {*FAULTS, *HEALTHY}:
        sys.exit(f"no such script: {', '.join(sorted(unknown))}")
    controls: dict[str, Outcome] = {}
    caught: dict[str, tuple[Finding | None, bool]] = {}
    weak: list[str] = []
    for name in (name for name in FAULTS if name in (names or FAULTS)):
        broken, controls[f"{name} --fixed"] = faulty(name, light=light), faulty(name, "--fixed", light=light)
        found = diagnosis(name, broken, controls[f"{name} --fixed"])
        caught[name] = found, broken.weights_differ
        said = f"{found.severity} {found.code}" if found else f"MISSED: {broken}"
        if found and (lacking := shortfall(name, broken)):
            weak.append(name)
            said += f", but WEAK: {lacking}"
        print(f"{name:42}{FAULTS[name]['kind']:8}{said}{'  (weights differ)' * broken.weights_differ}", flush=True)
    controls |= {name: healthy(name, light) for name in HEALTHY if name in (names or HEALTHY)}
    objections = {name: objection(each, HEALTHY.get(name, {}).get("may")) for name, each in controls.items()}
    alarms, warned = ([name for name in controls if objections[name] == kind] for kind in ("ALARM", "warned"))
    allowed = [name for name, each in controls.items() if each.findings and not objections[name]]
    for name in (*alarms, *warned, *allowed):
        print(f"{objections[name] or 'allowed'}: {name}: {controls[name]}")
    for kind in ("silent", "crash", "hang"):
        results = [result for name, result in caught.items() if FAULTS[name]["kind"] == kind]
        levels = [found.severity for found, _ in results if found]
        print(
            f"{kind}: the rig names {len(levels)} of {len(results)} ({levels.count('warning')} by a warning); "
            f"a weight comparison notices {sum(differ for _, differ in results)}"
        )
    print(
        f"of {len(controls)} healthy runs, the rig fails {len(alarms)} and warns on {len(warned)}; "
        f"{len(allowed)} more have a warning or no verdict, as their labels allow; "
        f"a weight comparison fails {sum(outcome.weights_differ for outcome in controls.values())}"
    )
    named = all(found for found, _ in caught.values()) and not weak
    holds = named and not alarms and len(warned) <= max(1, len(controls) // 10)
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
