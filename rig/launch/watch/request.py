"""What a user asks of `rig watch` or `rig.watch`."""

import math
import os
import secrets
from dataclasses import dataclass, field
from pathlib import Path

from rig.checks import registry
from rig.config import settings
from rig.errors import UsageError
from rig.launch.local import MAX_WORLD_SIZE
from rig.launch.watch import waiting
from rig.launch.watch.inbox import Inbox
from rig.rank.script.order import Order
from rig.store.folder import RunFolder
from rig.store.records import WATCH, Plan

WARN_AFTER_SECONDS = 60.0
_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # asking CUDA itself would keep the script from forking


@dataclass(frozen=True, kw_only=True)
class Request:
    name: str
    target: list[str] = field(default_factory=list)  # what follows `python`
    command: str | None = None
    out: str | Path | None = None
    nproc_per_node: int | None = None
    virtual_gpus: int | None = None
    timeout: float | None = None
    warn_after: float = WARN_AFTER_SECONDS
    every: int = 1
    fail_fast: bool = False
    parity: bool = False
    parity_args: list[str] = field(default_factory=list)
    sketches: bool = False
    strict: bool = False
    silence: list[str] = field(default_factory=list)
    promote: list[str] = field(default_factory=list)
    require: list[str] = field(default_factory=list)
    check: list[str] = field(default_factory=list)
    rank_local: list[str] = field(default_factory=list)

    def validate(self, flags: bool) -> None:
        """`flags`: name the settings as the command line does."""

        def refuse(key: str, wanted: str) -> UsageError:
            spelt = f"--{key.replace('_', '-')}" if flags else key
            return UsageError(f"{spelt} must be {wanted}, not {getattr(self, key)!r}.")

        for key, most in (("nproc_per_node", MAX_WORLD_SIZE), ("virtual_gpus", MAX_WORLD_SIZE), ("every", 10**9)):
            value = getattr(self, key)
            if (value is not None or key == "every") and not (type(value) is int and 1 <= value <= most):
                raise refuse(key, f"a whole number from 1 to {most:,}")
        for key in ("timeout", "warn_after"):
            value = getattr(self, key)
            if (value is not None or key != "timeout") and not (type(value) in (int, float) and 0 < value < math.inf):
                raise refuse(key, "a number of seconds above 0")
        if self.out is not None and not (isinstance(self.out, str | os.PathLike) and str(self.out)):
            raise refuse("out", "a folder")
        require = settings.families("require", self.require)
        registry.load(self.check).validate([], self.silence, self.promote, require, flags=flags)
        key = "--require" if flags else "require"
        if "parity" in require and not self.parity:
            raise UsageError(f"{key} names parity, which a script gets only from `rig watch --parity`.")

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
            command=self.command,
            rank_local=self.rank_local,
            strict=self.strict,
            silence=self.silence,
            promote=self.promote,
            require=settings.families("require", self.require),
            parity=self.parity,
        )

    def order(
        self, folder: RunFolder, plan: Plan, rank: int | None, inbox: Inbox, listener: int | None = None
    ) -> Order:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
        real = not self.virtual_gpus and visible and any(map(os.path.exists, _DRIVERS))
        return Order(
            folder=str(folder.path),
            run_id=plan.run_id,
            attempt=plan.attempt,
            supervisor=os.getpid(),
            rank=rank,
            ranks=plan.ranks,
            every=self.every,
            sketches=self.parity or self.sketches,
            virtual_gpus=self.virtual_gpus or 0,
            on_gpus=real or os.environ.get("RIG_METER") == "device",
            listener=listener,
            inbox=inbox.name,
            token=inbox.token,
            patience=waiting.PATIENCE_SECONDS,
        )
