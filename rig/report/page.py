"""Renders a summary of runs as one HTML page, which needs no script and no network."""

from datetime import datetime

import jinja2
from markupsafe import Markup

from rig.report import charts, matrix, module_table, terminal, wording
from rig.report.summary import Summary
from rig.text import printable

_MOST_OPEN = 10  # the other runs appear when their cell is clicked
_POINTS_ON_A_PAGE = 40_000  # for each rank; it keeps the page of a large sweep small
_MODULES_ON_A_PAGE = 5_000


def render(summary: Summary) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rig.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_as_text,
    )
    environment.globals.update(
        charts=charts, module_table=module_table, terminal=terminal, count=wording.count, tally=matrix.tally
    )
    environment.globals["now"] = f"{datetime.now().astimezone():%Y-%m-%d %H:%M:%S %Z}"
    failing = [index for index, entry in enumerate(summary.entries) if entry.report.exit_code]
    opened = failing[:_MOST_OPEN] or range(_MOST_OPEN if len(summary.entries) <= _MOST_OPEN else 0)
    points = max(40, _POINTS_ON_A_PAGE // len(summary.entries))
    most_rows = _MODULES_ON_A_PAGE // len(summary.entries)
    template = environment.get_template("page.html")
    return template.render(
        summary=summary, signature=wording.SIGNATURE, opened=opened, points=points, most_rows=most_rows
    )


def _as_text(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
