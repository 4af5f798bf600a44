"""Compares a script's ranks with one process."""

import math
import tempfile
import traceback
from pathlib import Path

from rig import sandbox
from rig.errors import Interrupted
from rig.launch import notices
from rig.launch.fork import client
from rig.launch.watch.extra_runs import ExtraRuns, SeveralRanks
from rig.launch.watch.request import Request
from rig.parity import attempts
from rig.parity.steps import NoVerdict
from rig.replay.script.spec import WorldSize
from rig.store.parity import ParityResult
from rig.store.records import Plan
from rig.store.report import Skipped


def compare(request: Request, ranks: int | None, protection: sandbox.Method | None, plan: Plan) -> ParityResult:
    """`ranks` is how many to start on this machine, or None if the script starts its own."""
    try:
        with tempfile.TemporaryDirectory(prefix="rig-") as scratch:
            runs = ExtraRuns(request, ranks, protection, Path(scratch))
            recorded, asked = runs.record(), request.nproc_per_node or request.virtual_gpus or ranks
            if request.stops_after and not asked and len(recorded) == 1 and recorded[0].one_device:
                return ParityResult(
                    run_id=plan.run_id, no_verdict="the script is written for one device", applies=False
                )
            result = attempts.against_one_process(recorded, runs.replay, runs.record)
        if runs.world_size is not None:
            result = with_limits(result, runs.world_size, starts_ranks=ranks is None)
    except (NoVerdict, SeveralRanks) as reason:
        result = ParityResult(no_verdict=str(reason))
    except OSError as error:
        result = ParityResult(no_verdict=f"the extra runs cannot use the temporary folder: {error}")
    except Interrupted:
        raise
    except Exception as error:  # the user's job must still run
        notices.say(f"the comparison with one process failed:\n{traceback.format_exc()}")
        result = ParityResult(no_verdict=f"the rig failed in the extra runs: {type(error).__name__}: {error}")
    finally:
        client.close_all()  # an idle fork server would keep its memory during the real run
    result.run_id = plan.run_id
    return result


def with_limits(result: ParityResult, world_size: WorldSize, *, starts_ranks: bool) -> ParityResult:
    """A copy of the world size that kept its value in the one-process run can hide a wrong factor, or cause one."""
    size, constant = world_size.size, world_size.constant_factor
    if constant is not None:
        reason = f"the world size is written as a number, and {constant} may be a copy of it that one process kept"
        advice = "keep the world size in one variable, or use dist.get_world_size()"
        factors = (each.factors[0] for each in result.mismatches if each.kind == "scaled" and each.factors)
        if any(math.isclose(max(each, 1 / each), size, rel_tol=0.01) for each in factors if each):
            return ParityResult(no_verdict=f"the gradient differs by a factor of {size}, but {reason}; {advice}")
        result.skipped.append(Skipped(what=f"a constant factor of {size}", reason=f"{reason}; {advice}"))
    elif starts_ranks:
        reason = f"one process got 1 where the script sets its world size, and any separate copy stayed {size}"
        result.skipped.append(Skipped(what="other copies of the world size", reason=reason))
    return result
