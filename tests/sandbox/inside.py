"""Runs code in a sandbox: `python inside.py SETTINGS`. It uses only the standard library, so it starts quickly."""

import json
import os
import sys
from pathlib import Path

from rig import sandbox
from rig.sandbox import libc, mounts

settings = json.loads(sys.argv[1])
exec(settings["before"])
if user := settings["user"]:
    os.setgroups([user + 1])
    os.setgid(user)
    os.setuid(user)
    libc.call("prctl", 4, 1, doing="PR_SET_DUMPABLE, which exec would do")
outside = mounts.visible()
if os.fork() == 0:
    sandbox.enter(settings["method"], Path(settings["scratch"]), [Path(path) for path in settings["writable"]])
    exec(settings["code"])
    sys.exit()
assert os.wait()[1] == 0
assert mounts.visible() == outside
exec(settings["after"])
sandbox.remove(Path(settings["scratch"]))
