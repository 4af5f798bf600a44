"""What a supervisor tells the processes of a watched script, through their environment."""

import os
from collections.abc import Mapping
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

    def variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        """What to add to an environment, for a Python that starts in it to follow this order."""
        path = os.pathsep.join(filter(None, [_STARTUP, environment.get("PYTHONPATH")]))
        return {VARIABLE: msgspec.json.encode(self).decode(), "PYTHONPATH": path}


def received() -> Order | None:
    if VARIABLE not in os.environ:
        return None
    order = msgspec.json.decode(os.environ[VARIABLE], type=Order)
    if order.rank is not None:  # what a rank starts is no rank
        del os.environ[VARIABLE]
        if rest := os.environ.pop("PYTHONPATH", "").removeprefix(_STARTUP).removeprefix(os.pathsep):
            os.environ["PYTHONPATH"] = rest
    return order
