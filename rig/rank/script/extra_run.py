"""The processes of one extra run of a script. They are forked from the fork server, which saves importing torch."""

import multiprocessing
import os
import random
import runpy
import socket
import sys
import traceback
from collections.abc import Mapping, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NoReturn

import msgspec
import numpy as np
import torch

from rig import sandbox, virtual
from rig.hooks import process_groups
from rig.patching import Patches
from rig.rank.script import spec as script_spec
from rig.replay.script import recompile
from rig.replay.script.spec import VARIABLE, TraceSpec
from rig.replay.script.tracer import Tracer
from rig.sandbox.trackers import REMOTE

_LIFETIME = Patches()
# A Slurm job would run outside the sandbox. Slurm refuses a job whose reservation does not exist.
_NO_NEW_JOBS = dict.fromkeys(("SBATCH_RESERVATION", "SALLOC_RESERVATION", "SLURM_RESERVATION"), "rig-extra-run")


def install(spec: TraceSpec) -> None:
    """In each of the run's processes. A script that sets no seed then starts alike in every run."""
    number = multiprocessing.current_process().name.rpartition("-")[2]  # tells the ranks of `mp.spawn` apart
    seed = int(os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or (int(number) - 1 if number.isdigit() else 0))
    seed %= 1 << 32
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    if spec.virtual_gpus:
        _LIFETIME.enter_context(virtual.virtual_gpus(spec.virtual_gpus))
    Tracer(_LIFETIME, spec)


def run(
    spec: TraceSpec,
    target: Sequence[str],
    ranks: Sequence[Mapping[str, str]],
    protection: sandbox.Method | None,
    scratch: Path,
) -> int:
    """Run `python TARGET` once with each of these sets of variables. Returns the first status that is not 0."""
    if protection is not None:
        sandbox.enter(protection, scratch, [Path(spec.folder)])
    for name in REMOTE:
        os.environ.pop(name, None)
    os.environ.update(sandbox.OFFLINE | _NO_NEW_JOBS, PYTHONPATH=script_spec.startup_path(os.environ))
    os.environ[VARIABLE] = msgspec.json.encode(spec).decode()  # for the processes that the script starts
    with socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN) as listener:
        for rank, variables in enumerate(ranks):
            if not os.fork():
                os.environ.update(variables)
                if "MASTER_PORT" in variables:
                    os.environ["MASTER_PORT"] = str(listener.getsockname()[1])
                    if rank == 0:
                        process_groups.serve_store_on(_LIFETIME, listener.detach())
                listener.close()
                _run_script(spec, target)
    for _ in ranks:
        if status := os.waitstatus_to_exitcode(os.wait()[1]):
            return status if status > 0 else 128 - status
    return 0


def _run_script(spec: TraceSpec, target: Sequence[str]) -> NoReturn:
    status = 1
    try:
        if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdigit():  # torch read it before the fork
            torch.set_num_threads(max(1, int(threads)))
        install(spec)
        recompile.install(_LIFETIME, spec.world_size)
        if target[0] == "-m":
            _put_first_on_path(Path.cwd())
            sys.argv[:] = target[1:]
            runpy.run_module(target[1], run_name="__main__", alter_sys=True)
        else:
            _put_first_on_path(Path(target[0]).resolve().parent)
            sys.argv[:] = target
            runpy.run_path(str(Path(target[0]).absolute()), run_name="__main__")  # Python's `__file__` is absolute
        status = 0
    except SystemExit as error:
        if status := int(bool(error.code)):
            print(f"The script exited with {error.code!r}.", file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        if not status:  # Python would wait for them as it exits
            for each in multiprocessing.active_children():
                if not each.daemon:
                    each.join()
        os._exit(status)


def _put_first_on_path(folder: Path) -> None:
    """The script must import its own modules, even if the fork server has imported others with the same names."""
    sys.path.insert(0, str(folder))
    hidden = set()
    for name in {each.partition(".")[0] for each in sys.modules} - {"__main__"}:
        own = PathFinder.find_spec(name, [str(folder)])
        loaded = getattr(sys.modules.get(name), "__spec__", None)
        if own and own.origin and loaded and loaded.has_location and Path(loaded.origin) != Path(own.origin):
            hidden.add(name)
    for name in [each for each in sys.modules if each.partition(".")[0] in hidden - {"rig"}]:
        del sys.modules[name]
