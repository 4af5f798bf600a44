"""Imported first by the scripts here: the garbage collector takes a third of a short process that loads torch."""

import atexit
import gc

gc.disable()
atexit.register(gc.freeze)
