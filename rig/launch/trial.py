"""Loads the workload once in a temporary process, so that bad input is refused before any rank starts."""

import pickle
import signal
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rig.config.schema import Config
from rig.errors import CannotStart, UsageError
from rig.launch import environment
from rig.launch.fork import client
from rig.launch.fork.jobs import Job
from rig.launch.processes import POLL_SECONDS
from rig.launch.stopwatch import Stopwatch
from rig.rank.workload_spec import TrialResult
from rig.store.reader import tail_text

_LEAST_SECONDS = 120  # a first import from a network file system can be slow, whatever `timeout` is


def load(config: Config, workload: dict[str, Any] | bytes, argv: Sequence[str], gpus: int | None = None) -> TrialResult:
    """`gpus` is how many this process must see, if not `world_size`."""
    with tempfile.TemporaryDirectory(prefix="rig-") as scratch:
        log, answer = Path(scratch, "log"), Path(scratch, "answer")
        variables = environment.of_local_rank("trial", 0, config.ranks) | environment.gpus(config.device)
        arguments = (config, workload, gpus or config.world_size, answer)
        job = Job.of("rig.rank.main:load_once", *arguments, log=log, argv=argv, environment=variables)
        child = client.server().start(job)
        stopwatch, timeout = Stopwatch(), max(config.timeout, _LEAST_SECONDS)
        try:
            while (status := child.poll()) is None:
                if stopwatch.read() > timeout:
                    raise CannotStart(f"Loading the workload took more than {timeout:g} s.")
                time.sleep(POLL_SECONDS / 2)
        finally:
            child.send_signal(signal.SIGKILL)
        if not answer.exists():
            last = tail_text(log, 1000).strip().rpartition("\n")[2]
            raise CannotStart(f"The process that loaded the workload ended with status {status}. {last}".strip())
        result: TrialResult | UsageError | CannotStart = pickle.loads(answer.read_bytes())
    if isinstance(result, Exception):
        raise result
    return result
