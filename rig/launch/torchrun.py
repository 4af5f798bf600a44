"""`launcher=torchrun`: torch's elastic launcher starts a supervisor for each rank, and they join as under any other."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from rig.config.schema import Config
from rig.errors import UsageError
from rig.launch import attempts, interrupts, plans, process_tree, verdicts
from rig.launch.fork.jobs import Job
from rig.launch.progress import bar
from rig.report.model import Report
from rig.store.folder import RunFolder
from rig.store.reader import latest_step, tail_text

_WORKER = Path(__file__).with_name("torchrun_worker.py")


def run(
    config: Config, instance: plans.Instance | None, argv: Sequence[str], *, progress: bool, embedded: bool
) -> Report:
    folder, plan = RunFolder.at(config.out, plans.name_of(config, instance)), plans.plan(config, instance)
    attempts.require_free(folder, plan)
    config = replace(config, out=str(folder.path), out_is_timed=False)
    with tempfile.TemporaryDirectory(prefix="rig-") as name, interrupts.deferred() as arrived:
        scratch = Path(name)
        path = Job.of("", log=None, argv=argv, environment={}).path
        (scratch / "order").write_bytes(pickle.dumps((path, pickle.dumps((config, instance, list(argv))))))
        journal = folder.rank(0, 0).journal
        with bar("step", config.steps, lambda: latest_step(journal), wanted=progress) as update:
            status = _run_agent(config.ranks, scratch, lambda: bool(arrived), update)
        if (scratch / "refusal").exists():
            raise UsageError((scratch / "refusal").read_text(encoding="utf-8"))
        if folder.plan.exists():
            report = replace(verdicts.current(folder), final=True)
        elif arrived:
            report = verdicts.without_verdict(folder, attempts.begin(folder, plan), "run.killed", "It was interrupted.")
        else:
            said = tail_text(scratch / "log", 1500).strip()
            report = verdicts.unstarted(folder, attempts.begin(folder, plan), f"torchrun exited with {status}.\n{said}")
        verdicts.store(folder, report)
    if arrived and embedded:
        signal.raise_signal(arrived[0])
    return report


def _run_agent(ranks: int, scratch: Path, interrupted: Callable[[], bool], update: Callable[[], None]) -> int:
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
    told = False
    while (status := agent.poll()) is None:
        if interrupted() and not told:
            agent.terminate()
            told = True
        update()
        time.sleep(0.02)
    return status
