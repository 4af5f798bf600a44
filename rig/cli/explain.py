"""`rig explain`: the cause and the fix of a finding's code."""

from textwrap import fill

from rig.cli import output
from rig.cli.flags import Parser
from rig.config.spelling import nearest
from rig.errors import UsageError
from rig.report.codes import CODES, Code

HELP = """\
usage: rig explain [CODE ...]

Shows the cause and the fix of a finding's code. Without a code, lists them all.
"""


def main(arguments: list[str]) -> int:
    flags, names = Parser("rig explain").read(arguments)
    if flags.help:
        output.say(HELP)
    elif names:
        output.say("\n\n".join([_describe(_find(name)) for name in names]))
    else:
        width = max(map(len, CODES))
        output.say("\n".join(f"{name:{width}}  {code.severity}" for name, code in CODES.items()))
    return 0


def _find(name: str) -> Code:
    spelling = name.strip().lower().replace("_", "-")
    if spelling in CODES:
        return CODES[spelling]
    if family := [code for code in CODES if code.startswith(f"{spelling}.")]:
        raise UsageError(f"{name!r} is a family of codes. Choose from: {', '.join(family)}.")
    guess = next((code for code in CODES if code.endswith(f".{spelling}")), None) or nearest(spelling, CODES)
    hint = f" Did you mean {guess!r}?" if guess else ""
    raise UsageError(f"unknown code {name!r}.{hint} `rig explain` lists them all.")


def _describe(code: Code) -> str:
    paragraphs = [
        fill(text, 100, initial_indent=label, subsequent_indent=" " * len(label), break_on_hyphens=False)
        for label, text in (("  cause: ", code.cause), ("  fix:   ", code.fix))
    ]
    return "\n".join([f"{code.severity} {code.name}", *paragraphs])
