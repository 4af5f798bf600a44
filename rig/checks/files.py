"""Checks that the files which a script saves hold all that it trains."""

from collections import defaultdict

from rig.checks.check import Context, JournalCheck, Outputs
from rig.checks.findings import RawFinding
from rig.checks.updates import PairedStep
from rig.report.wording import listed, numbered
from rig.store.events import Saved

_CODE = "step.lost-on-save"


class FileCheck(JournalCheck):
    family = "step"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._missing: dict[str, tuple[int, Saved]] = {}
        self._savers: dict[str, dict[int, Saved]] = defaultdict(dict)
        self._joined: set[str] = set()

    def see(self, step: PairedStep) -> tuple[()]:
        for rank, saved in step.of(Saved):
            self._missing = dict.fromkeys(saved.missing, (rank, saved)) | self._missing
            self._joined.update(saved.joined)
            for name in saved.names:
                self._savers[name].setdefault(rank, saved)
        return ()

    def finish(self) -> Outputs:
        if not self.context.finished:
            return
        if names := [name for name in self._missing if name not in self._savers and name not in self._joined]:
            message = f"The script saves other weights of the model, but not {listed(names)}, which it trains."
            yield self._finding(*self._missing[names[0]], message, names[0], "If a trained weight is left out")
        copies = self.context.copies
        for name, savers in self._savers.items():
            rank, saved = next(iter(savers.items()))
            parts = {each for region in copies.regions(name, rank) for each in region.ranks}
            if name not in self._joined and (others := parts - savers.keys()):
                message = f"{name} is a shard, and nothing saves that of {numbered('rank', others)}."
                yield self._finding(rank, saved, message, name, "For a shard made by hand")
                return

    def _finding(self, rank: int, saved: Saved, message: str, name: str, case: str) -> RawFinding:
        raw = RawFinding(_CODE, message, name, where=saved.where, severity="warning", case=case)
        return self.at(rank, saved, raw)
