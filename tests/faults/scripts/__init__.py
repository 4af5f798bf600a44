"""Faults that only a script can have. Each function trains on two ranks, and with `fixed` does what the rig advises."""

from tests.faults.scripts import checkpoints, gradients, placement, randomness, samples, schedules, tables, updates  # noqa: F401 (they register cases)
