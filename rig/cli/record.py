"""`rig record`: stores the first steps of an unedited script, for `rig diff`."""

import shlex

from rig.cli import output, script_command
from rig.launch.watch.extra_runs import STEPS
from rig.launch.watch.recording import record
from rig.report.terminal import short_path

HELP = f"""\
usage: rig record [FLAGS] train.py [ARGS...]
       rig record [FLAGS] --module package.module [ARGS...]

Stores the first steps of a script, for `rig diff`. The script runs four times, and cannot change your files.
For example: rig record --out A train.py; then make your change; rig record --like A --out B train.py; rig diff A B

  --out DIR             the recording's folder, which must be new or empty (default: a fresh one in outputs/)
  --like DIR            replay that recording's weights, samples and random draws; this unpickles, so you must trust it
  --nproc-per-node N    start N ranks, with torchrun's environment
  --virtual-gpus N      run a script written for CUDA on N emulated GPUs
  --max-steps N         record N steps (default {STEPS}, or as many as the recording that is replayed)
  --timeout S           end a run after S seconds without progress
  --unprotected         go on even where the kernel cannot protect your files from the script
"""
_FLAGS = ("out", "like", "nproc-per-node", "virtual-gpus", "max-steps", "timeout", "unprotected")


def main(arguments: list[str]) -> int:
    without = [each for each in script_command.FLAGS if each not in _FLAGS]
    if (request := script_command.read("record", HELP, arguments, without, parity=True)) is None:
        return 0
    path, size = record(request)
    name = shlex.quote(str(short_path(path)))
    output.say(f"Recorded in {name}, which takes {size / 1e6:,.2f} MB.")
    if request.like is None:
        output.say(f"After your change: python -m rig record --like {name} [FLAGS] {shlex.join(request.target)}")
    else:
        output.say(f"To compare: python -m rig diff {shlex.quote(request.like)} {name}")
    return 0
