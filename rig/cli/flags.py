"""The flag parsing that the commands share."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from rig.config.spelling import nearest
from rig.errors import UsageError


class Parser(argparse.ArgumentParser):
    """Takes flags and words in any order, and raises `UsageError` where argparse would exit."""

    def __init__(self, command: str) -> None:
        super().__init__(prog=command, add_help=False, allow_abbrev=False)
        self.add_argument("--help", "-h", action="store_true")

    def add_config_dir(self) -> None:
        self.add_argument("--config-dir", "-cd", action="append", type=Path, default=[], dest="config_dirs")

    def read(self, arguments: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
        """The flags, and the other words in the order given."""
        flags, words = self.parse_known_args([argument for argument in arguments if argument != "--"])
        for flag in (word.partition("=")[0] for word in words if word.startswith("-")):
            guess = nearest(flag, [name for action in self._actions for name in action.option_strings])
            self.error(f"unknown flag {flag}" + (f". Did you mean {guess}?" if guess else ""))
        return flags, words

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message.rstrip('.')}{'' if message.endswith('?') else '.'} See `{self.prog} --help`.")
