"""`launcher=torchrun`: starts torchrun, whose workers then execute the run as under any outside launch."""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from rig.config.schema import Config
from rig.errors import UsageError
from rig.launch import attempts, interrupts, plans, process_tree, verdicts
from rig.launch.fork.jobs import Job
from rig.launch.progress import LatestStep, bar
from rig.launch.workload import Caller
from rig.report.model import Report
from rig.store.folder import RunFolder
from rig.store.reader import tail_text

_WORKER = Path(__file__).with_name("torchrun_worker.py")


def run(config: Config, instance: plans.Instance | None, caller: Caller) -> Report:
    folder, plan = RunFolder.at(config.out, plans.name_of(config, instance)), plans.plan(config, instance)
    attempts.require_free(folder, plan)
    config = replace(config, out=str(folder.path), out_is_timed=False)
    with interrupts.deferred(reraise=caller.embedded) as arrived, tempfile.TemporaryDirectory(prefix="rig-") as name:
        scratch = Path(name)
        path = Job.of("", log=None, argv=[], environment={}).path
        arguments = pickle.dumps((config, instance, caller.embedded))
        (scratch / "arguments").write_bytes(pickle.dumps((path, sys.argv, arguments)))
        with bar("step", config.steps, LatestStep(folder), wanted=caller.progress) as update:
            status = _run_agent(config.ranks, scratch, update)
        if (scratch / "usage-error").exists():
            raise UsageError((scratch / "usage-error").read_text(encoding="utf-8"))
        if folder.plan.exists():
            report = replace(verdicts.current(folder), final=True)
        elif arrived:
            report = verdicts.without_verdict(folder, attempts.begin(folder, plan), "run.killed", "It was interrupted.")
        else:
            output = tail_text(scratch / "log", 1500).strip()
            report = verdicts.unstarted(
                folder, attempts.begin(folder, plan), f"torchrun exited with {status}.\n{output}"
            )
        caller.announce(report := verdicts.conclude(folder, report))
    return report


def _run_agent(ranks: int, scratch: Path, update: Callable[[], None]) -> int:
    # --standalone would listen on every address. With a file store, and none shared with the workers, nothing listens.
    options = {
        "nnodes": 1,
        "nproc-per-node": ranks,
        "max-restarts": 0,
        "rdzv-backend": "c10d",
        "rdzv-conf": "store_type=file",
        "rdzv-endpoint": scratch / "store",
        "rdzv-id": scratch.name,
        "local-addr": "127.0.0.1",
        "log-dir": scratch / "logs",
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    worker = ["--no-python", sys.executable, "-P", str(_WORKER), str(scratch)]
    # torchrun takes PET_* as options.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PET_")}
    with (scratch / "log").open("wb") as log:
        agent = subprocess.Popen(
            [sys.executable, "-P", "-m", "torch.distributed.run", *flags, *worker],
            env=variables | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=process_tree.die_with_parent,  # its workers notice, and end their ranks
        )
    terminated = False
    while (status := agent.poll()) is None:
        if interrupts.have_arrived() and not terminated:
            agent.terminate()
            terminated = True
        update()
        time.sleep(0.02)
    return status
