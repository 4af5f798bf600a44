"""The text of the sbatch scripts. They hold no config: a task reads its cell from the manifest."""

import re
import shlex
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path

from rig.search.slurm.resources import Options


def for_array(options: Options, setup: Sequence[str], sweep: Path, cells: Sequence[int]) -> str:
    step = ["srun", "--export=ALL", "--kill-on-bad-exit=0"]
    if "cpus-per-task" in options:  # srun does not inherit it from Slurm 22.05 on
        step.append(f"--cpus-per-task={options['cpus-per-task']}")
    # NCCL must see all of the job's GPUs on a node. If that exposes other jobs' GPUs too, `allocation` hides them.
    if "gpus-per-task" in options and "gpu-bind" not in options:
        step.append("--gpu-bind=none")
    listed = "\n       ".join(textwrap.wrap(" ".join(map(str, cells)), 100))
    return f"""{_head(options, setup, sweep)}
# Each task runs one of the cells in sweep.json. A requeued task starts clean.
cells=({listed})
cell=${{cells[$SLURM_ARRAY_TASK_ID]}}
"$python" -m rig.launchers.slurm clear "$sweep" "$cell"
{shlex.join(step)} "$python" -m rig.launchers.slurm run "$sweep" "$cell"
"""


def for_report(options: Options, setup: Sequence[str], sweep: Path) -> str:
    return f'{_head(options, setup, sweep)}\n"$python" -m rig.launchers.slurm report "$sweep"\n'


def _head(options: Options, setup: Sequence[str], sweep: Path) -> str:
    lines = ["#!/bin/bash", *(_directive(name, value) for name, value in options.items())]
    lines += ["", "set -e", f"cd {shlex.quote(str(Path.cwd()))}", *setup, ""]
    lines += [f"python={shlex.quote(sys.executable)}", f"sweep={shlex.quote(str(sweep))}", ""]
    return "\n".join(lines)


def _directive(name: str, value: str | bool) -> str:
    if isinstance(value, bool):
        return f"#SBATCH --{name}"
    if not value.isprintable():
        return f"# --{name} is on sbatch's command line: a directive cannot hold {value!r}"
    if re.fullmatch(r"[\w%+,./:=@-]+", value):
        return f"#SBATCH --{name}={value}"
    escaped = re.sub(r'(["\\])', r"\\\1", value)
    return f'#SBATCH --{name}="{escaped}"'
