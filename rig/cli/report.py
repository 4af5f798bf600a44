"""`rig report`: shows a run or a sweep, and writes its HTML and JUnit files."""

import sys
from pathlib import Path

from rig.checks import registry
from rig.cli import output
from rig.cli.flags import Parser
from rig.errors import UsageError
from rig.report import files, matrix, terminal
from rig.report.summary import Summary
from rig.search.sweeps import merging, rejudging
from rig.store.folder import RunFolder

HELP = """\
usage: rig report DIR [--to FOLDER] [--check MODULE ...]

Shows a run, a sweep, or all runs in the folders under DIR, and exits with the verdict's code.
A run that has not ended is judged from what its journals hold so far, and the report names the last step judged.
With --check, each run is judged again, with your checks from MODULE (a dotted name or a .py path).
The run's own report.json stays as it is.

Writes report.html and junit.xml, and for several runs a merged report.json, into DIR or else into FOLDER.
A file of such a name that the rig did not write is left alone.
"""


def main(arguments: list[str]) -> int:
    parser = Parser("rig report")
    parser.add_argument("--to")
    parser.add_argument("--check", action="append")
    flags, words = parser.read(arguments)
    if flags.help:
        output.say(HELP)
        return 0
    if len(words) != 1:
        parser.error("report takes one folder: the `out` of a run or of a sweep")
    path = RunFolder.at(words[0], "").path
    path = path.parent if path.name in ("report.json", "sweep.json") else path
    summary = merging.read(path)
    if flags.check:  # never from the run's config.yaml: a stored folder must not be able to run code
        summary = rejudging.again(summary, registry.load(flags.check))
    return present(summary, path if flags.to is None else RunFolder.at(flags.to, "").path)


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
