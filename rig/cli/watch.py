"""`rig watch`: checks the training of an unedited script."""

import argparse
import shlex
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from rig.cli import output
from rig.cli.flags import Parser
from rig.errors import UsageError
from rig.launch.watch.command import run
from rig.launch.watch.request import WARN_AFTER_SECONDS, Request, show_report

HELP = f"""\
usage: rig watch [FLAGS] train.py [ARGS...]
       rig watch [FLAGS] --module package.module [ARGS...]

Runs a script as Python would, checks its training, and prints the verdict on stderr.
Under torchrun or srun it joins the launch: torchrun ... -m -- rig watch --out DIR train.py

  --nproc-per-node N    start N ranks, with torchrun's environment
  --virtual-gpus N      run a script written for CUDA on N emulated GPUs
  --out DIR             the run's folder (default: a fresh one in outputs/)
  --timeout S           end the job after S seconds without progress
  --warn-after S        with no --timeout, report a stall after S seconds, and continue (default {WARN_AFTER_SECONDS:g})
  --fail-fast           end the job at the first error
  --every N             check every Nth step
  --parity              run the script on one rank first, and compare gradients; its side effects happen twice
  --parity-args 'ARGS'  added to that run's arguments, for its own batch size and output folder
  --check MODULE        also run your own checks, from a dotted name or a .py path; may be repeated
  --strict              count every warning as an error
  --require FAMILY,...  give no verdict unless these families were checked
  --silence CODE[:TENSOR], --promote CODE[:TENSOR]
                        drop such warnings, or count them as errors; * matches anything
  --rank-local TENSOR   a tensor that is meant to differ by rank; * matches anything
"""
_NUMBERS = {"nproc-per-node": int, "virtual-gpus": int, "every": int, "timeout": float, "warn-after": float}
_SWITCHES = ("fail-fast", "parity", "strict")
_LISTS = ("silence", "promote", "rank-local", "require", "check")


def main(arguments: list[str]) -> int:
    own, target = _split(arguments)
    parser = _parser()
    flags = vars(parser.read(own)[0])
    if flags.pop("help"):
        output.say(HELP)
        return 0
    if target in ([], ["-m"]):
        parser.error("watch needs a script, or --module and a module")
    if (extra := flags.pop("parity_args", None)) is not None and "parity" not in flags:
        parser.error("--parity-args needs --parity")
    again = shlex.join([word for word in own if not word.startswith("--out=")])
    command = f"python -m rig watch {again}{' ' * bool(again)}{shlex.join(target)}"
    request = Request.validated(
        flags=True, name=_name(target), target=target, command=command, parity_args=_words(extra), **flags
    )
    return run(request, show_report).exit_code


def _parser() -> Parser:
    parser = Parser("rig watch")
    for name, kind in (*_NUMBERS.items(), ("out", str), ("parity-args", str)):
        parser.add_argument(f"--{name}", type=kind, default=argparse.SUPPRESS)
    for name in (*_SWITCHES, *_LISTS):
        parser.add_argument(f"--{name}", action="append" if name in _LISTS else "store_true", default=argparse.SUPPRESS)
    return parser


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Split into the rig's flags, each as one word, and the script or module with its arguments."""
    own, words = list[str](), iter(arguments)
    for word in words:
        flag, has_value, value = word.partition("=")
        if flag in ("--module", "-m"):
            return own, ["-m", *([value] if has_value else []), *words]
        if word == "--":
            return own, list(words)
        if not word.startswith("-"):
            return own, [word, *words]
        flag = flag.replace("_", "-")  # torchrun takes both
        if not has_value and flag[2:] in (*_NUMBERS, *_LISTS, "out", "parity-args"):
            has_value, value = ("", "") if (following := next(words, None)) is None else ("=", following)
        own.append(f"{flag}{has_value}{value}")
    return own, []


def _name(target: list[str]) -> str:
    if target[0] != "-m":
        if not (Path(target[0]).is_file() or Path(target[0], "__main__.py").is_file()):
            raise UsageError(f"there is no script {target[0]}. The rig's flags go before it, the script's after.")
        return Path(target[0]).resolve().name
    top = target[1].partition(".")[0]  # to look deeper would import it
    if not top.isidentifier() or not (PathFinder.find_spec(top, [str(Path.cwd())]) or find_spec(top)):
        raise UsageError(f"--module: there is no module {target[1]!r} in this folder or on the path.")
    return target[1]


def _words(text: str | None) -> list[str]:
    try:
        return shlex.split(text or "")
    except ValueError as error:
        raise UsageError(f"--parity-args: {error}.") from None
