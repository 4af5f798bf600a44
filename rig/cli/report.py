"""`rig report`."""

from rig.cli import output
from rig.journal.folder import RunFolder
from rig.launchers import verdicts


def main(arguments: list[str]) -> int:
    report = verdicts.current(RunFolder.at(arguments[0], ""))
    output.show(report)
    return report.exit_code
