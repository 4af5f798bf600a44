import pytest


@pytest.fixture
def folder(tmp_path):
    """A user's config folder, under a name that Hydra's grammar would refuse."""
    path = tmp_path / "my configs, é ${x} 'q'"
    (path / "scenario").mkdir(parents=True)
    (path / "workload").mkdir()
    (path / "workload/table.yaml").write_text("_target_: mine.Table\nrows: 10\nsizes: [1, 2]\n")
    (path / "workload/graph.yaml").write_text("_target_: mine.Graph\nnodes: 5\n")
    (path / "scenario/base.yaml").write_text(
        "# @package _global_\n"
        "defaults: [{/workload: table}, _self_]\n"
        "description: The base\n"
        "strategy: dp\n"
        "world_size: 4\n"
        "expect: [run.crash]\n"
        "workload: {rows: 20}\n"
    )
    return path
