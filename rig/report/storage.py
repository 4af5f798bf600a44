"""Reads stored reports."""

from pathlib import Path

from rig.report.model import Report
from rig.store import loading
from rig.store.report import FORMAT


def load_report(path: Path) -> Report:
    return loading.load(path, Report, FORMAT, "a report", loading.MAX_REPORT_BYTES)
