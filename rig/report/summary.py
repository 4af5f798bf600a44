"""Combines the reports of several runs."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from rig.report.model import Report
from rig.report.terminal import layout, outcome
from rig.store.report import Finding, Verdict

FORMAT = 1

_STRATEGIES = ("single", "dp", "ddp", "fsdp", "torchrec")


@dataclass(frozen=True)
class Entry:
    folder: str
    settings: dict[str, str]
    report: Report

    @property
    def row(self) -> str:
        """Its name in the matrix, whose columns give the strategy and the world size."""
        rest = (f"{k}={v}" for k, v in self.settings.items() if k not in ("scenario", "strategy", "world_size"))
        return " ".join([self.report.run.name, *rest])

    @property
    def outcome(self) -> str:
        return outcome(self.report)

    @property
    def cause(self) -> Finding | None:
        """The first finding, if the run did not pass."""
        return None if self.report.verdict == "pass" else next(iter(self.report.findings), None)


@dataclass(frozen=True)
class Summary:
    path: Path
    entries: list[Entry]
    alone: bool = False
    """A single run, which has a report.json of its own."""

    @property
    def exit_code(self) -> int:
        return min((entry.report.exit_code for entry in self.entries), key=(2, 1, 3, 0).index)

    @property
    def counts(self) -> Counter[str]:
        return Counter(entry.outcome for entry in self.entries)

    @property
    def verdict(self) -> Verdict:
        if self.counts.keys() & {"fail", "not reproduced"}:
            return "fail"
        return "incomplete" if "incomplete" in self.counts else "pass"

    @property
    def emulated(self) -> int:
        return sum(entry.report.emulated for entry in self.entries)

    @property
    def columns(self) -> list[str]:
        def order(report: Report) -> tuple[int, str, int]:
            strategy = report.run.strategy
            return (*_STRATEGIES, strategy).index(strategy), strategy, report.run.world_size

        return list(dict.fromkeys(map(layout, sorted((entry.report for entry in self.entries), key=order))))

    @property
    def rows(self) -> dict[str, dict[str, list[int]]]:
        """The entries' indices, by row and column."""
        rows: dict[str, dict[str, list[int]]] = {}
        for index, entry in enumerate(self.entries):
            rows.setdefault(entry.row, {}).setdefault(layout(entry.report), []).append(index)
        return rows

    def as_json(self) -> dict[str, Any]:
        cells = [
            {"folder": entry.folder, "settings": entry.settings, "outcome": entry.outcome}
            | {key: getattr(entry.report, key) for key in _KEYS_OF_A_CELL}
            for entry in self.entries
        ]
        totals = {key: getattr(self, key) for key in ("verdict", "exit_code", "counts")}
        return {"format": FORMAT, **totals, "emulated": bool(self.emulated), "cells": cells}


_KEYS_OF_A_CELL = ("verdict", "exit_code", "expected", "emulated", "final", "run", "findings", "checks")


class Merged(msgspec.Struct):
    cells: msgspec.Raw
