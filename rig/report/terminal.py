"""A report as one screen of text."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import Console
from rich.text import Text

from rig.report.wording import count, numbered
from rig.store.report import Attempt, CheckResult, Finding, ReportRecord
from rig.text import printable

_SEVERITY_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold blue"}
_STATUS_STYLES = {"passed": "green", "failed": "red", "not_checked": "yellow"}
UNITS = {
    "placement": "tensor",
    "gradient": "gradient",
    "reduction": "gradient",
    "step": "update",
    "run": "process",
    "hunt": "case",
}
NOT_FINAL = "The run has not ended, or its launcher was killed."
_MOST_FINDINGS = 6
_MOST_LINES = 12
_MOST_SKIPPED = 2
_LONGEST_LINE = 600


def show(report: ReportRecord, stderr: bool = False) -> None:
    show_text(render(report), stderr)


def show_text(text: Text, stderr: bool = False) -> None:
    console = Console(highlight=False, stderr=stderr)
    if console.is_terminal:
        for line in text.split(allow_blank=True):
            _print_wrapped(console, line)
    else:
        plain = text.plain.encode(console.encoding, "backslashreplace").decode(console.encoding)
        print(plain, file=console.file, flush=True)


def render(report: ReportRecord) -> Text:
    blocks = [_headline(report), *_findings(report), _checks(report), _footer(report)]
    return Text("\n\n").join(block for block in blocks if block)


def outcome(report: ReportRecord) -> str:
    """The verdict in a word, with `expect` taken into account."""
    if report.expected:
        return "reproduced"
    return "not reproduced" if report.expect and report.verdict != "incomplete" else report.verdict


def warnings_suffix(report: ReportRecord) -> str:
    """For a pass that has warnings: " with 2 warnings"."""
    warnings = sum(each.severity == "warning" and each.caused_by is None for each in report.findings)
    return f" with {count(warnings, 'warning')}" if warnings and outcome(report) == "pass" else ""


def attempt_line(attempt: Attempt) -> str:
    status = "was restarted" if attempt.restarted else "was an earlier launch"
    return f"attempt {attempt.number} {status}: {' '.join([attempt.verdict, *attempt.codes])}"


def layout(report: ReportRecord) -> str:
    run = report.run
    sized = run.world_size and run.strategy != "single"
    return f"{run.strategy} x {run.world_size}" if sized else run.strategy


def facts(report: ReportRecord) -> list[str]:
    run = report.run
    known = [
        "running" if report.running else None,
        layout(report),
        f"{run.nodes} nodes" if run.nodes > 1 else None,
        run.backend,
        "emulated GPUs" if report.emulated else run.device,
        f"{run.dtype} autocast" if run.autocast else run.dtype,
        run.torch and f"torch {run.torch}",
        run.kernel and f"{run.kernel} kernel",
    ]
    return [fact for fact in known if fact]


def location(report: ReportRecord, finding: Finding) -> str:
    unit = "replica" if report.run.strategy == "dp" else "rank"
    parts = [
        finding.step is not None and f"step {finding.step}",
        finding.tensor,
        finding.ranks and report.run.world_size > 1 and numbered(unit, finding.ranks),
        finding.where,
    ]
    return ", ".join(str(part) for part in parts if part)


def short_path(path: Path) -> Path:
    """Relative to the working directory, if it is inside it."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _print_wrapped(console: Console, line: Text) -> None:
    indent = len(line.plain) - len(line.plain.lstrip())
    if not indent:  # commands and paths are not wrapped, so that they can be copied
        console.print(line, soft_wrap=True)
        return
    for piece in line[indent:].wrap(console, max(20, console.width - indent)):
        console.print(Text(" " * indent) + piece, soft_wrap=True)


def _headline(report: ReportRecord) -> Text:
    style = "bold green" if not report.exit_code else "bold yellow" if report.verdict == "incomplete" else "bold red"
    title = printable("  ".join(["", report.run.name, *facts(report)]))
    headline = Text.assemble((outcome(report).upper(), style), (warnings_suffix(report), "bold yellow"), title)
    if report.expect and not report.expected:
        headline.append(printable(f"\nexpected exactly: {', '.join(report.expect)}"))
    return headline


def _findings(report: ReportRecord) -> Iterator[Text]:
    """Root causes only, and one of each code: the rest are counted beneath it."""
    by_kind: dict[tuple[str, str], list[Finding]] = {}
    for finding in report.findings:
        if finding.caused_by is None:
            by_kind.setdefault((finding.code, finding.severity), []).append(finding)
    for first, *alike in list(by_kind.values())[:_MOST_FINDINGS]:
        yield _finding(report, first, alike)
    if hidden := list(by_kind)[_MOST_FINDINGS:]:
        yield Text(printable(f"and, in report.json: {', '.join(code for code, _ in hidden)}"), "dim")


def _finding(report: ReportRecord, finding: Finding, alike: Sequence[Finding]) -> Text:
    text = Text.assemble((printable(f"{finding.severity} {finding.code}"), _SEVERITY_STYLES[finding.severity]))
    text.append(printable(f"   {location(report, finding)}").rstrip())
    lines = printable(finding.message).splitlines()
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES - 1 :] = ["... the rest is in report.json"]
    text.append("".join(f"\n  {_shortened(line)}" for line in lines))
    if finding.severity != "note":
        text.append("\n  fix: ", "bold").append(printable(finding.fix))
    if alike:
        names = ", ".join(other.tensor or other.where or other.message for other in alike)
        text.append(_shortened(printable(f"\n  also: {names}")), "dim")
    if following := Counter(other.code for other in report.findings if other.caused_by == finding.id):
        listed = ", ".join(code if n == 1 else f"{code} ({n})" for code, n in following.items())
        text.append(printable(f"\n  following from it: {listed}"), "dim")
    return text


def _shortened(line: str) -> str:
    return line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}..."


def _checks(report: ReportRecord) -> Text:
    warnings = Counter(each.code.partition(".")[0] for each in report.findings if each.severity == "warning")
    shown, idle = report.checks, list[str]()
    unfinished = shown.get("run", CheckResult(status="passed", compared=0)).status != "passed"
    if report.verdict == "fail" and unfinished and not report.running:
        # The run broke off, which is why these were not checked.
        idle = [family for family, result in shown.items() if result.status == "not_checked" and not warnings[family]]
    lines = [
        _check(family, result, warnings[family], brief=bool(idle))
        for family, result in shown.items()
        if family not in idle
    ]
    lines += [Text(printable(f"  not checked, since the run ended early: {', '.join(idle)}"), "yellow")] * bool(idle)
    return Text("\n").join(lines)


def _check(family: str, result: CheckResult, warnings: int, brief: bool) -> Text:
    status, style = result.status.replace("_", " "), _STATUS_STYLES[result.status]
    if warnings and result.status == "passed":
        status, style = f"passed, {count(warnings, 'warning')} ", "yellow"
    text = Text.assemble(f"  {printable(family):<10} ", (f"{status:<12}", style))
    if result.compared:
        beyond = "beyond " if result.status == "not_checked" else ""
        text.append(f" {beyond}{count(result.compared, UNITS.get(family, 'comparison'))}")
    text.rstrip()
    notes = [f"not checked: {skipped.what}: {skipped.reason}" for skipped in result.skipped if not brief]
    if len(notes) > _MOST_SKIPPED + 1:
        notes[_MOST_SKIPPED:] = [f"and {len(notes) - _MOST_SKIPPED} more not checked, in report.json"]
    for note in notes:
        text.append(f"\n{'':13}{_shortened(printable(note))}", "dim")
    return text


def _footer(report: ReportRecord) -> Text:
    details = short_path(Path(report.run.out, "report.json"))
    lines = [
        *map(attempt_line, report.earlier),
        _loss_line(report),
        report.run.command and f"again: {report.run.command}",
        f"details: {details}" if report.final else None if report.running else NOT_FINAL,
    ]
    return Text(printable("\n".join(filter(None, lines))), "dim")


def _loss_line(report: ReportRecord) -> str | None:
    series = [losses for losses in report.losses.values() if losses]
    if not series:
        return None

    def mean(at: int) -> str:
        values = [value for losses in series if (value := losses[at][1]) is not None]
        return f"{sum(values) / len(values):.4g}" if len(values) == len(series) else "not finite"

    return f"loss: {mean(0)} -> {mean(-1)} in {count(report.run.steps, 'step')}"
