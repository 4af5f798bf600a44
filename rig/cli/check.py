"""`rig check`: runs the first steps of an unedited script under every check, parity included."""

from rig.cli import script_command
from rig.launch.watch.extra_runs import STEPS

MAX_STEPS = 20

HELP = f"""\
usage: rig check [FLAGS] train.py [ARGS...]
       rig check [FLAGS] --module package.module [ARGS...]

Runs the first steps of a script under every check, and compares the first {STEPS} with the same steps in one process.
Then it stops the script, and prints the verdict on stderr. The script writes its files as usual in these steps.
To check a whole job, use `rig watch`.
For example: rig check --nproc-per-node 2 train.py --batch-size 32

  --max-steps N         stop the script once every rank has completed N steps (default {MAX_STEPS}), and compare all N
{script_command.SHARED_HELP}"""


def main(arguments: list[str]) -> int:
    return script_command.main(
        "check", HELP, arguments, without=("parity", "every", "light"), parity=True, stops_after=MAX_STEPS
    )
