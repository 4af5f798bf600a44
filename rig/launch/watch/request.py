"""The settings of `rig watch` or `rig.watch`."""

import os
import secrets
from dataclasses import dataclass, field
from typing import Annotated, Any

from rig.checks import registry
from rig.config.settings import LocalRanks, Policy, Seconds, convert, rule, whole
from rig.errors import UsageError
from rig.launch import notices
from rig.report import terminal
from rig.report.model import Report
from rig.store.records import WATCH, Plan

WARN_AFTER_SECONDS = 60.0


@dataclass(frozen=True, kw_only=True)
class Request(Policy):
    name: str
    target: list[str] = field(default_factory=list)  # what follows `python`
    command: str | None = None
    out: Annotated[str, rule("a folder", os.fspath, min_length=1)] | None = None
    nproc_per_node: LocalRanks | None = None
    virtual_gpus: LocalRanks | None = None
    timeout: Seconds | None = None
    warn_after: Seconds = WARN_AFTER_SECONDS
    every: Annotated[int, whole(1, 10**9)] = 1
    light: bool = False
    max_steps: Annotated[int, whole(1, 10**9)] | None = None
    stops_after: int | None = None  # without `max_steps`. It does not change how many steps parity compares
    fail_fast: bool = False
    parity: bool = False
    parity_args: list[str] = field(default_factory=list)
    unprotected: bool = False  # parity's extra runs may go on where the kernel cannot protect the user's files
    like: Annotated[str, rule("a folder", os.fspath, min_length=1)] | None = None  # what `rig record` replays
    rank_local: list[str] = field(default_factory=list)

    @classmethod
    def validated(cls, *, flags: bool, **values: Any) -> "Request":
        """`flags`: name the settings as the command line does."""
        name = (lambda key: f"--{key.replace('_', '-')}") if flags else str
        request = cls(**convert(cls, values, name))
        registry.load(request.check).validate([], request.silence, request.promote, request.require, flags=flags)
        if "parity" in request.require and not request.parity:
            raise UsageError(
                f"{name('require')} names parity, which a script gets only from `rig check` or `rig watch --parity`."
            )
        if request.light and request.every > 1:
            raise UsageError(
                f"{name('light')} reads other rows at each step, so with {name('every')} some would never be read. "
                "Drop either."
            )
        return request

    @property
    def limit(self) -> int | None:
        return self.max_steps or self.stops_after

    def plan(self) -> Plan:
        return Plan(
            run_id=secrets.token_hex(8),
            name=self.name,
            ranks=self.nproc_per_node or 0,
            strategy=WATCH,
            world_size=self.nproc_per_node or 0,
            device="virtual" if self.virtual_gpus else "",
            timeout=self.timeout,
            warn_after=self.timeout or self.warn_after,
            every=self.every,
            light=self.light,
            max_steps=self.limit,
            command=self.command,
            rank_local=self.rank_local,
            strict=self.strict,
            silence=self.silence,
            promote=self.promote,
            require=self.require,
            parity=self.parity,
        )


def show_report(report: Report) -> None:
    """On stderr, since stdout belongs to the script."""
    with notices.optional():
        terminal.show(report, stderr=True)
