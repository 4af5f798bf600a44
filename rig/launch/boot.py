"""Starts the fork server or a subreaper. It is run by its path, and imports the rig from its client's `sys.path`."""

import importlib
import json
import sys

if __name__ == "__main__":
    sys.path[:] = json.loads(sys.argv[2])
    importlib.import_module(sys.argv[3]).serve(int(sys.argv[1]))
