"""What a supervisor tells the processes of a watched script, through their environment."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import msgspec

VARIABLE = "RIG_WATCH"
_STARTUP = str(Path(__file__).parent / "startup")


class Order(msgspec.Struct, kw_only=True, frozen=True):
    folder: str
    run_id: str
    attempt: int
    supervisor: int  # its process id
    rank: int | None = None  # None: the script starts its own ranks, if any, and each finds its place
    ranks: int = 0
    every: int = 1
    sketches: bool = False
    virtual_gpus: int = 0
    on_gpus: bool = False
    listener: int | None = None  # the descriptor of a socket that is bound to MASTER_PORT
    inbox: str = ""  # the name of the supervisor's socket for heartbeats and storage problems
    token: str = ""  # which every message to it begins with
    patience: float = 30.0  # seconds to wait for a folder that does not answer, as a journal is opened or closed
    host: str = ""
    job: str | None = None  # Slurm's

    def variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        """What to add to an environment, for a Python that starts in it to follow this order."""
        path = os.pathsep.join(filter(None, [_STARTUP, environment.get("PYTHONPATH")]))
        here = msgspec.structs.replace(self, host=os.uname().nodename, job=os.environ.get("SLURM_JOB_ID"))
        return {VARIABLE: msgspec.json.encode(here).decode(), "PYTHONPATH": path}

    @contextmanager
    def exported(self) -> Iterator[None]:
        """For the children of this process. What else is set in the environment meanwhile stays."""
        outer = os.environ.get(VARIABLE)
        os.environ.update(self.variables(os.environ))
        try:
            yield
        finally:
            _withdraw()
            os.environ.update({} if outer is None else {VARIABLE: outer})


def received() -> Order | None:
    if VARIABLE not in os.environ:
        return None
    order = msgspec.json.decode(os.environ[VARIABLE], type=Order)
    # sbatch and srun carry the environment to where the supervisor can neither be seen nor see.
    elsewhere = order.host != os.uname().nodename or os.environ.get("SLURM_JOB_ID") not in (None, order.job)
    if elsewhere or order.rank is not None:  # what a rank starts is no rank
        _withdraw()
    return None if elsewhere else order


def _withdraw() -> None:
    os.environ.pop(VARIABLE, None)
    entries = os.environ.pop("PYTHONPATH", "").split(os.pathsep)
    if _STARTUP in entries:
        entries.remove(_STARTUP)
    if any(entries):
        os.environ["PYTHONPATH"] = os.pathsep.join(entries)
