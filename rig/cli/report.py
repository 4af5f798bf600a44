"""`rig report`: shows a run or a sweep, and writes its HTML and JUnit files."""

import sys
from pathlib import Path

from rig.cli import output
from rig.cli.flags import Parser
from rig.errors import UsageError
from rig.report import files, matrix, terminal
from rig.report.summary import Summary
from rig.search.sweeps import merging
from rig.store.folder import RunFolder

HELP = """\
usage: rig report DIR [--to FOLDER]

Shows a run, a sweep, or all runs in the folders under DIR, and exits with the verdict's code.
A run that has not ended is judged from what its journals hold so far.

Writes report.html and junit.xml, and for several runs a merged report.json, into DIR or else into FOLDER.
A file of such a name that the rig did not write is left alone.
"""


def main(arguments: list[str]) -> int:
    parser = Parser("rig report")
    parser.add_argument("--to")
    flags, words = parser.read(arguments)
    if flags.help:
        output.say(HELP)
        return 0
    if len(words) != 1:
        parser.error("report takes one folder: the `out` of a run or of a sweep")
    path = RunFolder.at(words[0], "").path
    path = path.parent if path.name in ("report.json", "sweep.json") else path
    return present(merging.read(path), path if flags.to is None else RunFolder.at(flags.to, "").path)


def present(summary: Summary, destination: Path) -> int:
    try:
        page = files.write(summary, destination)
    except (OSError, files.InTheWay) as error:
        message = str(error)
        if isinstance(error, OSError):
            message = f"cannot write to {destination}: {error.strerror}. Name another folder with `rig report --to`."
        if destination != summary.path:
            raise UsageError(message) from None
        output.complain(f"rig: {message}")  # the verdict of a read-only folder is still shown
        page = None
    with output.ignore_closed_pipe(sys.stdout):
        terminal.show_text(matrix.render(summary, page))
    return summary.exit_code
