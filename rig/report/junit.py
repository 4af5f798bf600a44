"""Renders a summary as JUnit XML, with one test case for each run."""

from xml.etree import ElementTree

from rig.report.summary import Summary
from rig.report.terminal import layout
from rig.report.wording import SIGNATURE
from rig.text import printable

# A run without a verdict is an error, since CI systems show a skipped test as green.
_ELEMENTS = {"fail": "failure", "not reproduced": "failure", "incomplete": "error"}


def render(summary: Summary) -> bytes:
    kinds = [_ELEMENTS.get(entry.outcome) for entry in summary.entries]
    totals = {"tests": len(kinds), "failures": kinds.count("failure"), "errors": kinds.count("error"), "skipped": 0}
    attributes = {name: str(number) for name, number in totals.items()}
    root = ElementTree.Element("testsuites", attributes)
    root.append(ElementTree.Comment(f" {SIGNATURE} "))
    suite = ElementTree.SubElement(root, "testsuite", {"name": "rig", **attributes})
    for entry, kind in zip(summary.entries, kinds, strict=True):
        report = entry.report
        name = layout(report) if summary.alone else entry.folder
        case = ElementTree.SubElement(suite, "testcase", classname=printable(report.run.name), name=printable(name))
        if kind is not None:
            cause = entry.cause
            code, message = (cause.code, cause.message) if cause else (entry.outcome, ", ".join(report.expect))
            details = ElementTree.SubElement(case, kind, type=printable(code), message=printable(message))
        else:
            details = ElementTree.SubElement(case, "system-out")  # it says what was emulated or not checked
        details.text = str(report)
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)) + b"\n"
