"""Starts the fork server or a keeper. It is run by its path, so that it finds the rig wherever its client did."""

import importlib
import json
import sys

if __name__ == "__main__":
    sys.path[:] = json.loads(sys.argv[2])
    importlib.import_module(sys.argv[3]).serve(int(sys.argv[1]))
