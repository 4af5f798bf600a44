"""--parity on scripts that shard. `tests/parity/test_shards.py` joins shards without a launch."""

import importlib.util

import pytest

WITH_TORCHREC = pytest.mark.skipif(not importlib.util.find_spec("torchrec"), reason="TorchRec is not installed")


@pytest.mark.parametrize(
    "script",
    [
        "sharded.py fsdp1 clip",
        "sharded.py tp",
        "sharded.py megatron",
        "sharded.py stages",
        pytest.param("ranker.py adagrad", marks=WITH_TORCHREC),
    ],
)
def test_joined_shards_match_one_process(script, watch):
    watched = watch("--nproc-per-node", 2, "--parity", *script.split())
    assert (watched.outcome, watched.report.checks["parity"].status) == ((0, []), "passed")


def test_a_fault_on_which_all_shards_agree_is_found(watch):
    watched = watch("--nproc-per-node", 2, "--parity", "sharded.py", "fsdp2", "own-count")
    [finding] = watched.report.findings
    assert (watched.process.returncode, finding.code) == (1, "parity.one-rank-differs")
    assert "depending on the batch" in finding.message
