"""Reads stored reports."""

from pathlib import Path

from rig.report.model import FORMAT, Report
from rig.store import loading


def load_report(path: Path) -> Report:
    return loading.load(path, Report, FORMAT, "a report", loading.MAX_REPORT_BYTES)
