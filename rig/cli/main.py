"""Chooses the command, and turns whatever it raises into an exit code."""

import sys
import traceback
from collections.abc import Sequence
from importlib import import_module

from rig.cli import output
from rig.config.spelling import nearest
from rig.errors import CannotStart, UsageError

WRONG_USAGE = 2
NO_VERDICT = 3

# Each module has `main(arguments) -> int`, and is imported only when it is used.
SUBCOMMANDS = {
    "check": "rig.cli.check",
    "watch": "rig.cli.watch",
    "record": "rig.cli.record",
    "diff": "rig.cli.diff",
    "report": "rig.cli.report",
    "list": "rig.cli.list_scenarios",
    "explain": "rig.cli.explain",
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        return _dispatch(arguments)
    except UsageError as error:
        output.complain(f"rig: {error}")
        return WRONG_USAGE
    except CannotStart as error:
        output.complain(f"rig: {error}")
        return NO_VERDICT
    except KeyboardInterrupt:
        output.complain("rig: interrupted, so there is no verdict.")
        return NO_VERDICT
    except (Exception, SystemExit):
        # If not caught, either could end the process with 0 or 1, which are verdicts on the model.
        output.complain(f"{traceback.format_exc()}rig: the rig itself failed, so there is no verdict.")
        return NO_VERDICT


def _dispatch(arguments: list[str]) -> int:
    first = arguments[0] if arguments else ""
    if first in SUBCOMMANDS:
        return int(import_module(SUBCOMMANDS[first]).main(arguments[1:]))
    if first.isalpha() and (guess := nearest(first, SUBCOMMANDS)):
        raise UsageError(f"unknown command {first!r}. Did you mean {guess!r}?")
    return int(import_module("rig.cli.run").main(arguments))
