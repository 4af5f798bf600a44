"""`rig watch`: checks the training of an unedited script."""

from rig.cli import script_command

HELP = f"""\
usage: rig watch [FLAGS] train.py [ARGS...]
       rig watch [FLAGS] --module package.module [ARGS...]

Runs a script as Python would, checks its training, and prints the verdict on stderr.
Under torchrun or srun it joins the launch: torchrun ... -m -- rig watch --out DIR train.py

  --max-steps N         stop the script once every rank has completed N steps
  --light               for long jobs: check every step, on a rotating share of each large tensor's rows
  --every N             check every Nth step
  --parity              also compare the first steps with one process, in extra runs of the script
{script_command.SHARED_HELP}"""


def main(arguments: list[str]) -> int:
    return script_command.main("watch", HELP, arguments)
