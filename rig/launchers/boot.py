"""The fork server's script. It is run by its path, so that it finds the rig wherever its client did."""

import json
import sys

if __name__ == "__main__":
    sys.path[:] = json.loads(sys.argv[2])

    from rig.launchers.fork_server import serve

    serve(int(sys.argv[1]))
