"""`rig.watch`."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rig.errors import UsageError
from rig.launch.watch.block import WatchedBlock
from rig.launch.watch.request import WARN_AFTER_SECONDS, Request, show_report
from rig.report.model import Report


class watch:
    """Check the training inside a `with` block, as `rig watch` checks a script. The keywords are its flags.

    Every rank enters the block. When it ends, the verdict is printed once and stored in `out`, and `report` holds it.
    """

    def __init__(
        self,
        *,
        out: str | Path | None = None,
        virtual_gpus: int | None = None,
        timeout: float | None = None,
        warn_after: float = WARN_AFTER_SECONDS,
        every: int = 1,
        light: bool = False,
        fail_fast: bool = False,
        strict: bool = False,
        silence: Iterable[str] = (),
        promote: Iterable[str] = (),
        rank_local: Iterable[str] = (),
        require: Iterable[str] = (),
        check: Iterable[str | Path] | Path = (),
    ) -> None:
        self._request = Request.validated(
            flags=False,
            name=Path(sys.argv[0]).name if sys.argv and sys.argv[0] else "python",
            out=out,
            virtual_gpus=virtual_gpus,
            timeout=timeout,
            warn_after=warn_after,
            every=every,
            light=bool(light),
            fail_fast=bool(fail_fast),
            strict=bool(strict),
            silence=_listed(silence),
            promote=_listed(promote),
            rank_local=_listed(rank_local),
            require=_listed(require),
            check=_listed(check),
        )
        self._watched: WatchedBlock | None = None

    @property
    def report(self) -> Report:
        if self._watched is None or self._watched.report is None:
            raise UsageError("rig.watch has no report until its `with` block has ended.")
        return self._watched.report

    def __enter__(self) -> "watch":
        if self._watched is not None:
            raise UsageError("this rig.watch has been used already. Call rig.watch() again for each `with` block.")
        self._watched = WatchedBlock(self._request, show_report)
        self._block = self._watched.watching()
        self._block.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._block.__exit__(*error)


def _listed(values: Iterable[object] | Path) -> list[str]:
    return [str(values)] if isinstance(values, str | Path) else list(map(str, values))
