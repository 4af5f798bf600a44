"""Compares a script's ranks with one process."""

import tempfile
from pathlib import Path

from rig import sandbox
from rig.launch.watch.extra_runs import ExtraRuns
from rig.launch.watch.request import Request
from rig.parity import routes
from rig.parity.steps import NoVerdict
from rig.store.parity import ParityResult
from rig.store.records import Plan
from rig.store.report import Skipped


def compare(request: Request, ranks: int | None, protection: sandbox.Method | None, plan: Plan) -> ParityResult:
    """`ranks` is how many to start on this machine, or None if the script starts its own."""
    try:
        with tempfile.TemporaryDirectory(prefix="rig-") as scratch:
            runs = ExtraRuns(request, ranks, protection, Path(scratch))
            result = routes.against_one_process(runs.record(), runs.replay)
    except NoVerdict as reason:
        result = ParityResult(no_verdict=str(reason))
    except OSError as error:
        result = ParityResult(no_verdict=f"the extra runs cannot use the temporary folder: {error}")
    if ranks and ranks != plan.ranks:
        result.skipped.append(Skipped(what=f"{plan.ranks} ranks", reason=f"the extra runs had {ranks}, on one node"))
    result.run_id = plan.run_id
    return result
