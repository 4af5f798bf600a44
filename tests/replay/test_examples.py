import re

import pytest
import torch

from tests.toys import roots

GEOMETRIC = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="PyTorch Geometric needs TorchScript to import")


@pytest.mark.parametrize(
    ("target", "keys"),
    [
        pytest.param("graph_convolution.KarateGcn", {"resume": 1}, marks=GEOMETRIC),
        pytest.param("knowledge_graph.Triples", {"world_size": 3}, marks=GEOMETRIC),
        ("sequence_model.Reversal", {"strategy": "dp", "steps": 1}),
    ],
)
def test_a_public_model_passes(target, keys, run):
    report = run({"_target_": f"examples.{target}"}, **{"steps": 2, **keys})
    assert (report.verdict, roots(report), report.checks["parity"].status) == ("pass", [], "passed"), str(report)
    assert {each.what for each in report.checks["parity"].skipped} <= {"the global batch in training mode"}


@GEOMETRIC
def test_a_models_own_loss_method_bypasses_ddp(run):
    report = run({"_target_": "examples.knowledge_graph.WithItsOwnLoss"}, steps=1)
    assert roots(report) == [("error", "step.gradients-differ", "node_emb.weight")]
    assert report.checks["parity"].status == "not_checked"


def test_the_how_to_pages_workload_passes_and_resumes(run, request, tmp_path, monkeypatch):
    page = (request.config.rootpath / "docs/check-your-model.md").read_text()
    (tmp_path / "clicks.py").write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])
    monkeypatch.syspath_prepend(tmp_path)
    report = run({"_target_": "clicks.Clicks"}, resume=3)
    assert (report.verdict, report.checks["parity"].status, roots(report)) == ("pass", "passed", [])
