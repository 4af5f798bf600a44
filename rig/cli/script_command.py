"""What `rig check` and `rig watch` share: they read flags and a script from the command line, and run the script."""

import argparse
import shlex
from collections.abc import Collection
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from rig.cli import output
from rig.cli.flags import Parser
from rig.errors import UsageError
from rig.launch.watch.command import run
from rig.launch.watch.request import WARN_AFTER_SECONDS, Request, show_report

SHARED_HELP = f"""\
  --nproc-per-node N    start N ranks, with torchrun's environment
  --virtual-gpus N      run a script written for CUDA on N emulated GPUs
  --out DIR             the run's folder (default: a fresh one in outputs/)
  --timeout S           end the job after S seconds without progress
  --warn-after S        with no --timeout, report a stall after S seconds, and continue (default {WARN_AFTER_SECONDS:g})
  --fail-fast           end the job at the first error
  --parity-args 'ARGS'  added to the script's arguments in parity's extra runs with one process
  --unprotected         make parity's extra runs even where the kernel cannot protect your files from them
  --check MODULE        also run your own checks, from a dotted name or a .py path; may be repeated
  --strict              count every warning as an error
  --require FAMILY,...  give no verdict unless these families were checked
  --silence CODE[:TENSOR], --promote CODE[:TENSOR]
                        drop such warnings, or count them as errors; * matches anything
  --rank-local TENSOR   a tensor that is meant to differ by rank; * matches anything
"""
_VALUES = {
    "nproc-per-node": int,
    "virtual-gpus": int,
    "every": int,
    "max-steps": int,
    "timeout": float,
    "warn-after": float,
    "out": str,
    "parity-args": str,
    "like": str,
}
_SWITCHES = ("fail-fast", "light", "parity", "unprotected", "strict")
_LISTS = ("silence", "promote", "rank-local", "require", "check")
FLAGS = (*_VALUES, *_SWITCHES, *_LISTS)


def main(name: str, help_text: str, arguments: list[str], without: Collection[str] = (), **defaults: object) -> int:
    """Run the command `rig NAME`. It lacks the flags in `without`, and `defaults` are fields of its `Request`."""
    request = read(name, help_text, arguments, (*without, "like"), **defaults)
    return 0 if request is None else run(request, show_report).exit_code


def read(
    name: str, help_text: str, arguments: list[str], without: Collection[str], **defaults: object
) -> Request | None:
    """None if the help was asked for, and has been shown."""
    own, target = _split(arguments)
    parser = _parser(name, without)
    flags = defaults | vars(parser.read(own)[0])
    if flags.pop("help"):
        output.say(help_text)
        return None
    if target in ([], ["-m"]):
        parser.error(f"{name} needs a script, or --module and a module")
    for flag in ("parity-args", "unprotected"):
        if flag.replace("-", "_") in flags and "parity" not in flags:
            parser.error(f"--{flag} needs --parity")
    flags["parity_args"] = _words(str(flags.get("parity_args", "")))
    again = shlex.join([word for word in own if not word.startswith("--out=")])
    command = f"python -m rig {name} {again}{' ' * bool(again)}{shlex.join(target)}"
    return Request.validated(flags=True, name=_name(target), target=target, command=command, **flags)


def _parser(command: str, without: Collection[str]) -> Parser:
    parser = Parser(f"rig {command}")
    for name in (each for each in FLAGS if each not in without):
        if name in _VALUES:
            parser.add_argument(f"--{name}", type=_VALUES[name], default=argparse.SUPPRESS)
        else:
            action = "append" if name in _LISTS else "store_true"
            parser.add_argument(f"--{name}", action=action, default=argparse.SUPPRESS)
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
        if not has_value and flag[2:] in (*_VALUES, *_LISTS):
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


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise UsageError(f"--parity-args: {error}.") from None
