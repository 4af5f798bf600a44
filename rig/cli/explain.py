"""`rig explain`: the cause and the fix of a finding's code."""

from collections.abc import Mapping
from textwrap import fill

from rig.checks import registry
from rig.cli import output
from rig.cli.flags import Parser
from rig.config.spelling import nearest
from rig.errors import UsageError
from rig.report.codes import Entry

HELP = """\
usage: rig explain [--check MODULE] [CODE ...]

Shows the cause and the fix of a finding's code. Without a code, lists them all.

  --check MODULE  include the codes of your own checks (repeatable)
"""


def main(arguments: list[str]) -> int:
    parser = Parser("rig explain")
    parser.add_argument("--check", action="append", default=[])
    flags, names = parser.read(arguments)
    if flags.help:
        output.say(HELP)
        return 0
    codes = registry.load(flags.check).codes
    if names:
        output.say("\n\n".join([_describe(_find(name, codes)) for name in names]))
    else:
        width = max(map(len, codes))
        output.say("\n".join(f"{name:{width}}  {code.severity}" for name, code in codes.items()))
    return 0


def _find(name: str, codes: Mapping[str, Entry]) -> Entry:
    spelling = name.strip().lower().replace("_", "-")
    if spelling in codes:
        return codes[spelling]
    if family := [code for code in codes if code.startswith(f"{spelling}.")]:
        raise UsageError(f"{name!r} is a family of codes. Choose from: {', '.join(family)}.")
    guess = next((code for code in codes if code.endswith(f".{spelling}")), None) or nearest(spelling, codes)
    hint = f" Did you mean {guess!r}?" if guess else ""
    raise UsageError(f"unknown code {name!r}.{hint} `rig explain` lists them all.")


def _describe(code: Entry) -> str:
    paragraphs = [
        fill(text, 100, initial_indent=label, subsequent_indent=" " * len(label), break_on_hyphens=False)
        for label, text in (("  cause: ", code.cause), ("  fix:   ", code.fix))
    ]
    raised = ["  The rig reports its findings as errors."] * code.raised
    return "\n".join([f"{code.severity} {code.name}", *paragraphs, *raised])
