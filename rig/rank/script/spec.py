"""What a supervisor tells the processes of a watched script, through their environment."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import msgspec

from rig.rank.spec import RankSpec

VARIABLE = "RIG_WATCH"
Notice = Literal[
    "heartbeat",  # progress that no journal shows
    "change",  # a process has become a rank, or has stored its exit status
    "limit",  # a rank has the steps of --max-steps
    "problem",  # evidence could not be stored
]
_STARTUP = str(Path(__file__).parent / "startup")


class ScriptSpec(RankSpec, kw_only=True, frozen=True):
    supervisor: int  # its process id
    max_steps: int | None = None
    listener: int | None = None  # the descriptor of a socket that is bound to MASTER_PORT
    socket: str = ""  # the name of the supervisor's socket for each `Notice`
    token: str = ""  # which every message to it begins with
    folder_timeout: float = 30.0  # seconds to wait for the folder, as a journal is opened or closed
    idle_seconds: float = 0.0  # after which idle.json goes to the run's folder, and not to the spool
    host: str = ""
    job: str | None = None  # Slurm's

    @property
    def starts_ranks(self) -> bool:
        """Whether the script starts its own ranks, if any. Each process then finds out which rank it is."""
        return not self.ranks

    def variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        """What to add to an environment, for a Python that starts in it to be watched."""
        here = msgspec.structs.replace(self, host=os.uname().nodename, job=os.environ.get("SLURM_JOB_ID"))
        return {VARIABLE: msgspec.json.encode(here).decode(), "PYTHONPATH": startup_path(environment)}

    @contextmanager
    def exported(self) -> Iterator[None]:
        """For the children of this process. What else is set in the environment meanwhile stays."""
        outer = os.environ.get(VARIABLE)
        os.environ.update(self.variables(os.environ))
        try:
            yield
        finally:
            _remove_variables()
            os.environ.update({} if outer is None else {VARIABLE: outer})


def startup_path(environment: Mapping[str, str]) -> str:
    """The PYTHONPATH with which a fresh Python loads the rig."""
    return os.pathsep.join(filter(None, [_STARTUP, environment.get("PYTHONPATH")]))


def received() -> ScriptSpec | None:
    if VARIABLE not in os.environ:
        return None
    spec = msgspec.json.decode(os.environ[VARIABLE], type=ScriptSpec)
    # sbatch and srun carry the environment to processes that the supervisor cannot reach.
    elsewhere = spec.host != os.uname().nodename or os.environ.get("SLURM_JOB_ID") not in (None, spec.job)
    if elsewhere or not spec.starts_ranks:  # a rank's child processes are not ranks
        _remove_variables()
    return None if elsewhere else spec


def _remove_variables() -> None:
    os.environ.pop(VARIABLE, None)
    entries = os.environ.pop("PYTHONPATH", "").split(os.pathsep)
    if _STARTUP in entries:
        entries.remove(_STARTUP)
    if any(entries):
        os.environ["PYTHONPATH"] = os.pathsep.join(entries)
