"""Scores `rig check` on the blind rounds: python -m corpus.score_rounds [ROUND | ROUND/NAME ...].

docs/scorecard.md has the rules. It fails if a script does worse than rounds/shortfalls.json records.
"""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from corpus import score

ROUNDS = score.HERE / "rounds"
KNOWN: dict[str, str] = json.loads((ROUNDS / "shortfalls.json").read_text())
_Result = tuple[str, str, score.Outcome]  # a run, its grade, and its report


def _fault(folder: Path, case: dict[str, Any]) -> list[_Result]:
    script, name = folder / "faults" / f"{case['name']}.py", f"{folder.name}/{case['name']}"
    broken, fixed = (score.watch(script, case["flags"], *given, command="check") for given in ([], ["--fixed"]))
    if score.first_new(case, broken, fixed) is None:
        grade = "missed"
    else:
        grade = "weak" if case["severity"] == "error" and broken.status != 1 else "named"
    return [(name, grade, broken), (f"{name} --fixed", _grade(fixed), fixed)]


def _healthy(folder: Path, name: str, label: dict[str, Any]) -> list[_Result]:
    outcome = score.watch(folder / "healthy" / f"{name}.py", label["flags"], command="check")
    return [(f"{folder.name}/{name}", _grade(outcome), outcome)]


def _grade(healthy: score.Outcome) -> str:
    if healthy.status not in (0, 3):
        return "failed"
    if any(each.code != "run.not-checked" for each in healthy.findings):
        return "warned"
    return "no verdict" if healthy.status else "passed"


def _results(folder: Path, wanted: list[str]) -> Iterator[_Result]:
    def is_wanted(name: str) -> bool:
        return not wanted or folder.name in wanted or f"{folder.name}/{name}" in wanted

    faults, healthy = (json.loads((folder / name).read_text()) for name in ("index.json", "healthy.json"))
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(_fault, folder, case) for case in faults if is_wanted(case["name"])]
        runs += [pool.submit(_healthy, folder, name, label) for name, label in healthy.items() if is_wanted(name)]
        yield from (result for run in runs for result in run.result())


def main(wanted: list[str]) -> int:
    folders = sorted(each for each in ROUNDS.iterdir() if each.is_dir())
    names = {each.name for each in folders} | {f"{p.parts[-3]}/{p.stem}" for p in ROUNDS.glob("*/*/*.py")}
    if unknown := set(wanted) - names:
        sys.exit(f"no such round or script: {', '.join(sorted(unknown))}")
    worse = 0
    for folder in folders:
        grades: Counter[str] = Counter()
        for name, grade, outcome in _results(folder, wanted):
            grades[grade] += 1
            known = KNOWN.get(name)
            is_new = grade not in ("named", "passed", known) and (grade, known) != ("weak", "missed")
            worse += is_new
            if grade != "passed":
                print(f"{grade.upper() if is_new else grade:11}{name}: {outcome}", flush=True)
        if grades:
            print(f"round {folder.name}: {', '.join(f'{count} {grade}' for grade, count in sorted(grades.items()))}")
    return 1 if worse else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
