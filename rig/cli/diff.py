"""`rig diff`: shows where two recordings of a script first differ."""

from pathlib import Path

from rig.cli import output
from rig.cli.flags import Parser
from rig.errors import UsageError
from rig.parity import diff
from rig.parity.routes import PERTURBATIONS
from rig.report import files
from rig.report.summary import Entry, Summary
from rig.report.terminal import short_path
from rig.store.folder import RunFolder
from rig.store.recording import Recording, RecordingFolder

HELP = """\
usage: rig diff A B [--to FOLDER]

Compares two recordings, and names the first step, module and tensor that differ beyond rounding. It runs no script.
Exits with 0 if they are the same, 1 if they differ, and 3 if there is no verdict.

    rig record --out A train.py
    rig record --like A --out B train.py      after your change
    rig diff A B

Writes report.html, report.json and junit.xml into FOLDER, or else into a fresh folder in outputs/.
"""
_CONCLUSIONS = {
    "pass": "{b} is the same as {a}, within rounding.",
    "fail": "{b} differs from {a}.",
    "incomplete": "There is no verdict.",
}


def main(arguments: list[str]) -> int:
    parser = Parser("rig diff")
    parser.add_argument("--to")
    flags, words = parser.read(arguments)
    if flags.help:
        output.say(HELP)
        return 0
    if len(words) != 2:
        parser.error("diff takes two folders that `rig record` wrote")
    first, second = map(_load, words)
    destination = RunFolder.at(flags.to, "diff").path
    report = diff.report(first, second, destination)
    try:
        page = files.write(Summary(RecordingFolder(Path(words[1])).index, [Entry("", {}, report)], True), destination)
    except OSError as error:
        raise UsageError(f"cannot write to {destination}: {error.strerror}. Name another folder with --to.") from None
    output.show(report)
    output.say(f"page: {short_path(page)}\n\n{_CONCLUSIONS[report.verdict].format(a=first.name, b=second.name)}")
    return report.exit_code


def _load(word: str) -> Recording:
    folder = RecordingFolder(short_path(RunFolder.at(word, "").path))
    if RunFolder(folder.path).plan.exists() and not folder.index.exists():
        raise UsageError(
            f"{folder.path} is the folder of a checked run, which keeps no recording. With the same script, arguments "
            "and --nproc-per-node, run `python -m rig record --out A train.py` before your change, and "
            "`python -m rig record --like A --out B train.py` after it. Then run `python -m rig diff A B`."
        )
    return folder.load(PERTURBATIONS)
