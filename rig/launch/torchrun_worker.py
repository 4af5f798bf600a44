"""What `launcher=torchrun` has torchrun start. It is run by its path, and reads its arguments from a private folder."""

import pickle
import sys
from pathlib import Path

if __name__ == "__main__":
    scratch = Path(sys.argv[1])
    sys.path[:], sys.argv[:], arguments = pickle.loads((scratch / "arguments").read_bytes())

    from rig.errors import UsageError
    from rig.launch import outside, workload

    config, instance, embedded = pickle.loads(arguments)
    launch = outside.find()
    assert launch is not None
    try:
        workload.run(config, instance, workload.Caller(embedded=embedded), launch)
    except UsageError as error:
        if launch.rank == 0:
            (scratch / "usage-error").write_text(str(error), encoding="utf-8")
