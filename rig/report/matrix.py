"""Shows a summary of runs on the terminal."""

from collections import Counter
from pathlib import Path

from rich.cells import cell_len
from rich.text import Text

from rig.report import terminal
from rig.report.summary import Entry, Summary
from rig.report.wording import count
from rig.text import printable

_STYLES = {"pass": "green", "reproduced": "green", "incomplete": "yellow"}
_MOST_CAUSES = 20


def render(summary: Summary, page: Path | None) -> Text:
    footer = Text(_line(f"page: {terminal.short_path(page)}") if page else "", "dim")
    if summary.alone:
        return Text("\n").join(filter(None, [terminal.render(summary.entries[0].report), footer]))
    blocks = [_headline(summary), _table(summary), _causes(summary), _warnings(summary), footer]
    return Text("\n\n").join(filter(None, blocks))


def tally(summary: Summary) -> str:
    outcomes = ", ".join(f"{number:,} {outcome}" for outcome, number in summary.counts.most_common())
    emulated = f"; {summary.emulated:,} on emulated GPUs" if summary.emulated else ""
    return f"{count(len(summary.entries), 'run')}: {outcomes}{emulated}"


def _headline(summary: Summary) -> Text:
    return Text.assemble((summary.verdict.upper(), f"bold {_STYLES.get(summary.verdict, 'red')}"), "  ", tally(summary))


def _table(summary: Summary) -> Text:
    def cell(indices: list[int]) -> Text:
        outcomes = [summary.entries[index].outcome for index in indices]
        words = {word: word if (n := outcomes.count(word)) == 1 else f"{word} ({n})" for word in outcomes}
        return Text(", ").join(Text(text, _STYLES.get(word, "red")) for word, text in words.items()) or Text("-", "dim")

    columns = summary.columns
    lines = [[Text("run", "bold"), *(Text(_line(column), "bold") for column in columns)]]
    for name, row in summary.rows.items():
        lines.append([Text(_line(name)), *(cell(row.get(column, [])) for column in columns)])
    widths = [max(cell_len(text.plain) for text in column) for column in zip(*lines, strict=True)]
    for line in lines:
        for text, width in zip(line[:-1], widths, strict=False):
            text.pad_right(width - cell_len(text.plain))
    return Text("\n").join(Text("  ").join(line) for line in lines)


def _causes(summary: Summary) -> Text:
    failing = [entry for entry in summary.entries if entry.report.exit_code]
    failing.sort(key=lambda entry: entry.outcome == "incomplete")
    lines = [_cause(entry) for entry in failing[:_MOST_CAUSES]]
    if len(failing) > _MOST_CAUSES:
        lines.append(Text(f"and {len(failing) - _MOST_CAUSES:,} more, on the page", "dim"))
    return Text("\n").join(lines)


def _warnings(summary: Summary) -> Text:
    """Of the runs that passed, which the table shows as a bare `pass`."""
    runs: Counter[str] = Counter()
    for report in (entry.report for entry in summary.entries if entry.outcome == "pass"):
        runs.update({each.code for each in report.findings if each.severity == "warning" and each.caused_by is None})
    lines = [_line(f"warning {code} in {count(number, 'run')} that passed") for code, number in sorted(runs.items())]
    return Text("\n".join(lines), "yellow")


def _cause(entry: Entry) -> Text:
    text = Text.assemble((entry.outcome, _STYLES.get(entry.outcome, "red")), " ", _line(entry.folder))
    if entry.outcome == "not reproduced":
        text.append(_line(f"  expected exactly: {', '.join(entry.report.expect)}"))
    if finding := entry.cause:
        message = finding.message.strip().partition("\n")[0]
        text.append("\n  " + _line(f"{finding.code}: {message}")[:300])
    return text


def _line(text: str) -> str:
    return printable(text).replace("\n", "\\n")
