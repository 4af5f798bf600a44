"""Prints docs/codes.md from the catalogue."""

from itertools import groupby

from rig.report.codes import CODES

_INTRODUCTION = """\
# Finding codes

`rig explain CODE` prints any one of these. In a fix, NAME is the tensor's name in the model and ATTR its name in its
own module; a finding gives the actual names. "No verdict" makes a run `incomplete`, unless it also has an error.
`rig explain` lists a code under the severity that it was first released with, since programs read that list.

<!-- Written by `make docs` from rig/report/catalogue/. -->
"""


def page() -> str:
    lines = [_INTRODUCTION]
    for family, codes in groupby(CODES.values(), lambda code: code.family):
        lines += [f"## {family}", "", "| code | severity | cause | fix |", "|---|---|---|---|"]
        for code in codes:
            severity: str = "no verdict" if code.no_verdict else code.level
            severity += "; may be silenced" * code.may_silence
            lines.append(f"| `{code.name}` | {severity} | {code.cause} | {code.fix} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
