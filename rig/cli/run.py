"""The command without a subcommand: Hydra's flags and overrides, then a run."""

from importlib.metadata import version
from textwrap import indent

from rig.cli import output
from rig.cli.flags import Parser
from rig.config import compose, interpolation, keywords
from rig.config.schema import KEYS, Config
from rig.errors import UsageError

HELP = """\
Tells whether a PyTorch model with sparse parts trains correctly on many GPUs.

usage:
  rig check [FLAGS] train.py [ARGS ...]                      check a script's first steps against one process
  rig watch [FLAGS] train.py [ARGS ...]                      check a script's whole run
  rig record [FLAGS] train.py [ARGS ...]                     store a script's first steps, for `rig diff`
  rig diff A B                                               show where two recordings first differ
  rig +scenario=spmm_dp [KEY=VALUE ...]                      run a scenario
  rig workload._target_=my_model.Recsys +workload.dim=64     run a rig.Workload of your own
  rig --multirun +scenario=dlrm_ddp world_size=2,4           run a sweep; with launcher=slurm, as job arrays
  rig report DIR                                             show a run or a sweep, and write HTML and JUnit
  rig list                                                   show the scenarios
  rig explain [CODE]                                         show a finding's cause and fix

flags:
  --multirun, -m              run every combination of KEY=A,B  KEY=range(1,4)  +scenario=glob(*)
  --config-dir DIR, -cd DIR   also look in DIR/scenario/ and DIR/workload/
  --cfg job, -c job           print the config and do not run
  --resolve                   with --cfg: replace ${{...}} references by their values
  --package KEY, -p KEY       with --cfg: print only this key
  --check MODULE              the same as check=[MODULE]; may be repeated
  --strict                    the same as strict=true
  --version, --help

keys and their defaults:
{keys}

exit codes:
  0 no error found, 1 the training has a fault, 2 wrong usage, 3 no verdict
"""

_UNSUPPORTED = {
    ("--config-path", "-cp", "--config-name", "-cn"): "Use --config-dir DIR +scenario=NAME for DIR/scenario/NAME.yaml",
    ("--info", "-i", "--hydra-help"): "Use --cfg job to see the config",
    ("--run", "-r"): "Leave it out: the rig runs by default",
    ("--shell-completion", "-sc"): "Use `rig list` to see the scenarios",
    ("--experimental-rerun",): "Copy the run's config.yaml to DIR/scenario/ and use --config-dir DIR +scenario=config",
}


def main(arguments: list[str]) -> int:
    _refuse_unsupported(arguments)
    parser = Parser("rig")
    parser.add_config_dir()
    parser.add_argument("--cfg", "-c", choices=["job"])
    parser.add_argument("--check", action="append")
    parser.add_argument("--package", "-p")
    parser.add_argument("--multirun", "-m", action="store_true")
    for flag in ("--resolve", "--strict", "--version"):
        parser.add_argument(flag, action="store_true")
    flags, overrides = parser.read(arguments)
    if flags.strict:
        overrides.append("strict=true")
    if flags.check:
        if any(each.lstrip("+").startswith("check=") for each in overrides):
            raise UsageError("check is given twice, as --check and as check=. Keep one.")
        overrides.append(keywords.argument("check", interpolation.escape(flags.check)))
    if flags.help:
        lines = compose.DEFAULTS_FILE.read_text(encoding="utf-8").splitlines()
        output.say(HELP.format(keys=indent("\n".join(line for line in lines if not line.startswith("#")), "  ")))
    elif flags.version:
        output.say(f"rig {version('sparse-rig')}")
    elif flags.cfg and flags.multirun:
        raise UsageError("--cfg shows one config. Drop --multirun, and give each key one value.")
    elif flags.cfg:
        output.say(compose.preview(overrides, flags.config_dirs, resolve=flags.resolve, package=flags.package))
    elif flags.resolve or flags.package is not None:
        raise UsageError("--resolve and --package work only with --cfg job.")
    elif flags.multirun:
        from rig.cli import sweep

        return sweep.run(overrides, flags.config_dirs)
    else:
        return _run(compose.compose(overrides, flags.config_dirs))
    return 0


def _refuse_unsupported(arguments: list[str]) -> None:
    # Before argparse, which would read `-cn` as `-c n`.
    for flag, _, value in (argument.partition("=") for argument in arguments):
        key = flag.lstrip("-").replace("-", "_")
        if (
            flag.startswith("-")
            and key.partition(".")[0] in (*KEYS, "scenario")
            and flag not in ("--strict", "--check")
        ):
            raise UsageError(f"{flag} is not a flag. Type {key}={value or 'VALUE'}, without dashes.")
        for spellings, advice in _UNSUPPORTED.items():
            if flag in spellings:
                raise UsageError(f"the rig does not support Hydra's {flag}. {advice}.")


def _run(config: Config) -> int:
    # Imported here, so that help and usage errors do not wait for the launchers.
    from rig.launch.workload import Caller
    from rig.search import local

    if config.launcher == "slurm":
        from rig.cli import sweep
        from rig.config.sweep import Variant

        return sweep.submit([Variant({}, config)], alone=True)
    return local.run(config, None, Caller(output.wants_progress(), announce=output.show)).exit_code
