"""`rig list`: prints the scenarios."""

from rig.cli import output
from rig.cli.flags import Parser
from rig.config.compose import scenarios

HELP = """\
usage: rig list [--config-dir DIR]

Shows the built-in scenarios, and those in DIR/scenario/. Run one with `rig +scenario=NAME`.
"""


def main(arguments: list[str]) -> int:
    parser = Parser("rig list")
    parser.add_config_dir()
    flags, words = parser.read(arguments)
    if flags.help:
        output.say(HELP)
        return 0
    if words:
        parser.error(f"list takes no {words[0]!r}, only --config-dir DIR")
    found = scenarios(flags.config_dirs)
    width = max(map(len, found), default=0)
    output.say("\n".join(f"{name:{width}}  {description}".rstrip() for name, description in found.items()))
    return 0
