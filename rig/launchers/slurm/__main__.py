"""Stored sbatch files call this module, so its name cannot change."""

import sys

from rig.cli.slurm_task import main

sys.exit(main(*sys.argv[1:]))
