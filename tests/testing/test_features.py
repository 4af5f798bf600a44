"""What works in an ordinary test works in a distributed one."""

import json
import os
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest


def outcomes(reports):
    return {name: "xfail" if hasattr(each, "wasxfail") else each.outcome for name, each in reports.items()}


def failures(reports):
    return {name: each.longreprtext for name, each in reports.items() if not each.passed}


def test_the_body_runs_on_every_rank_in_fresh_processes(session, pytester):
    reports = session(f"""
        seen = []

        @pytest.mark.distributed(world_size=[1, 3], device=["cpu", "virtual"])
        def test_sum(rank, world_size, device, tmp_path, request):
            assert not seen and os.getpid() != {os.getpid()}
            seen.append(rank)
            assert str(device) == ("cpu" if "cpu" in request.node.name else f"cuda:{{rank}}")
            (tmp_path / str(rank)).touch()
            total = torch.tensor([rank + 1], device=device)
            dist.all_reduce(total)
            assert total.item() == sum(range(world_size + 1)) and len(os.listdir(tmp_path)) == world_size
            open(f"pid-{{os.getpid()}}", "x").close()
        """)
    assert failures(reports) == {}
    assert list(reports) == [f"test_sum[{size}-{device}]" for size in (1, 3) for device in ("cpu", "virtual")]
    assert len(list(pytester.path.glob("pid-*"))) == 8
    assert [bool(each.user_properties) for each in reports.values()] == [False, True, False, True]


def test_where_fixtures_run(session, pytester):
    pytester.makeconftest("""
        import os, threading, pytest

        @pytest.fixture(scope="session", params=["a", "b"])
        def once(request):
            with open("made", "a") as file:
                file.write(request.param)
            return os.getpid()

        @pytest.fixture(scope="session")
        def cannot_travel():
            return os.getpid(), threading.Lock()
        """)
    reports = session(f"""
        @pytest.fixture(scope="module", autouse=True)
        def effect():
            torch.set_default_dtype(torch.float64)
            yield
            torch.set_default_dtype(torch.float32)

        @pytest.fixture
        def own(rank):
            yield rank, os.getpid()
            dist.barrier()
            open(f"undone-{{os.getpid()}}", "x").close()

        @pytest.mark.distributed
        class TestAll:
            @classmethod
            def setup_class(cls):
                cls.ready = True

            def test_it(self, once, cannot_travel, own, rank, monkeypatch, capsys):
                assert once == {os.getpid()} and cannot_travel[0] == os.getpid() and own == (rank, os.getpid())
                assert self.ready and torch.ones(1).dtype == torch.float64
                print(rank)
                assert capsys.readouterr().out == f"{{rank}}\\n"
        """)
    assert (len(reports), failures(reports)) == (2, {})
    assert (pytester.path / "made").read_text() == "ab"
    assert len(list(pytester.path.glob("undone-*"))) == 4


def test_outcomes(session):
    reports = session("""
        import unittest
        pytestmark = pytest.mark.distributed(device="cpu")

        @pytest.mark.parametrize("world_size", [1, 3])
        def test_sizes(world_size): assert dist.get_world_size() == world_size
        @pytest.mark.skip
        def test_marked_skip(): assert False
        def test_one_skips(rank): rank and pytest.skip("only here")
        def test_skip_hides_no_failure(rank): assert rank and pytest.skip()
        @pytest.mark.xfail(strict=True, raises=KeyError)
        def test_one_xfails(rank): {0: 0}[rank]; dist.barrier()
        @pytest.mark.xfail(raises=KeyError)
        def test_other_error(rank): raise (KeyError if rank else ValueError)
        @pytest.mark.xfail(strict=True)
        def test_strict_pass(): pass
        @pytest.mark.xfail
        def test_expected_death(): os._exit(1)
        def test_raises():
            with pytest.raises(KeyError): {}[0]
        def test_subtest(subtests, rank):
            with subtests.test(): assert not rank
        class TestOld(unittest.TestCase):
            def test_it(self): self.assertEqual(dist.get_rank(), 0)
        """)
    assert outcomes(reports) == {
        **dict.fromkeys(["test_sizes[1]", "test_sizes[3]", "test_raises"], "passed"),
        **dict.fromkeys(["test_marked_skip", "test_one_skips"], "skipped"),
        **dict.fromkeys(["test_one_xfails", "test_expected_death"], "xfail"),
        **dict.fromkeys(["test_skip_hides_no_failure", "test_other_error", "test_strict_pass"], "failed"),
        **dict.fromkeys(["test_subtest", "TestOld::test_it"], "failed"),
    }
    assert reports["test_one_skips"].longrepr[2] == "Skipped: only here"
    assert "XPASS(strict)" in reports["test_strict_pass"].longreprtext
    assert "1 != 0" in reports["TestOld::test_it"].longreprtext


def test_a_fixture_s_error_keeps_its_phase(session):
    reports = session("""
        pytestmark = pytest.mark.distributed(device="cpu")

        @pytest.fixture
        def early(rank): assert not rank
        @pytest.fixture
        def late(rank): yield; assert not rank
        def test_setup(early): dist.barrier()
        def test_teardown(late): pass
        """)
    assert [(each.when, each.outcome) for each in reports.values()] == [("setup", "failed"), ("teardown", "failed")]
    assert all("assert not 1" in each.longreprtext for each in reports.values())


def test_flags_warnings_and_junit(pytester, write):
    write("""
        pytestmark = pytest.mark.distributed(device="cpu")

        def test_left_out(): assert False
        def test_warns(record_property):
            warnings.warn("on both ranks", FutureWarning)
            record_property("rows", 3)
        @pytest.mark.filterwarnings("error")
        def test_strict(rank):
            print("said by", rank)
            rank and warnings.warn("fatal")
        def test_never(): pass
        """)
    result = pytester.runpytest("-x", "-k", "not left", "--junitxml=out.xml", "-o", "junit_logging=system-out")
    result.assert_outcomes(passed=1, failed=1, deselected=1)
    assert result.stdout.str().count("FutureWarning: on both ranks") == 1
    first, second = ElementTree.parse(pytester.path / "out.xml").iter("testcase")
    assert [each.attrib for each in first.iter("property")] == [{"name": "rows", "value": "3"}]
    assert second.find("failure").get("message") == "UserWarning: fatal"
    assert re.findall(r"said by \d", second.find("system-out").text) == ["said by 1"]


def test_without_capture_ranks_write_to_the_terminal(pytester, write, capfd):
    write("""
        @pytest.mark.distributed(device="cpu")
        def test_it(rank): os.write(1, f"live from {rank}\\n".encode())
        """)
    pytester.inline_run("-s").assertoutcome(passed=1)
    assert sorted(re.findall(r"live from (\d)", capfd.readouterr().out)) == ["0", "1"]


def test_xdist_and_coverage(pytester, monkeypatch):
    """One worker: `make test` runs this suite's own distributed tests under two."""
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    pytester.makepyfile(
        shard="def of(rank):\n    if rank:\n        return 1\n    return 0\ndef unused():\n    return 2"
    )
    pytester.makepyfile("""
        import pytest, shard

        @pytest.mark.distributed(device="cpu")
        @pytest.mark.parametrize("number", range(2))
        def test_it(rank, number, worker_id): assert shard.of(rank) == rank and worker_id.startswith("gw")
        """)
    pytester.runpytest_subprocess("-n", "1", "--cov=shard", "--cov-report=json").assert_outcomes(passed=2)
    assert json.loads((pytester.path / "coverage.json").read_text())["files"]["shard.py"]["missing_lines"] == [6]


def test_ranks_draw_different_numbers_unless_the_module_sets_a_seed(session, write):
    body = """
        import random, numpy
        {}
        @pytest.mark.distributed(device="cpu")
        def test_{}():
            drawn = [None, None]
            dist.all_gather_object(drawn, (torch.rand(2).tolist(), numpy.random.rand(), random.random()))
            assert [mine == theirs for mine, theirs in zip(*drawn)] == [{}] * 3
        """
    write(body.format("torch.manual_seed(1); numpy.random.seed(1); random.seed(1)", "seeded", True), "test_seeded")
    assert outcomes(session(body.format("", "free", False))) == {"test_free": "passed", "test_seeded": "passed"}


def test_a_module_that_starts_threads_is_not_forked(session):
    reports = session("""
        from concurrent.futures import ThreadPoolExecutor
        pool = ThreadPoolExecutor(1)
        pool.submit(lambda: torch.ones(500, 500) @ torch.ones(500, 500)).result()

        @pytest.mark.distributed(device="cpu")
        def test_it(): assert pool.submit(dist.get_world_size).result(timeout=10) == 2
        """)
    assert outcomes(reports) == {"test_it": "passed"}


def test_bad_markers_are_errors_of_their_own_tests(session):
    said = {
        "world_size=0": "world_size must be a whole number from 1 to 64, but is 0",
        "world_size=[]": "but is []",
        "size=2": "no option 'size'. The options: world_size, device",
        "2, 'cpu'": "only world_size may be given without its name",
        "device='gpu'": "Choose from: auto, cuda, virtual, cpu",
        "device='cpu', backend='nccl'": "needs GPUs",
        "require=['step']": "require needs checks=True",
        "checks=True, require='step,reductoin'": "Did you mean 'reduction'?",
        "timeout=-1": "a number of seconds above 0",
        "checks={'expect': ['step.weights-difer']}": "Did you mean step.weights-differ?",
    }
    source = "".join(f"@pytest.mark.distributed({given})\ndef test_{n}(): pass\n" for n, given in enumerate(said))
    reports = session(source + "def test_unmarked(rank): pass")
    for report, message in zip(reports.values(), [*said.values(), "needs @pytest.mark.distributed"], strict=True):
        assert (report.when, report.outcome) == ("setup", "failed")
        assert message in report.longreprtext


def test_too_few_real_gpus_is_a_skip_that_says_so(session, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (report,) = session("@pytest.mark.distributed(device='cuda')\ndef test_it(): pass").values()
    assert report.skipped
    assert "needs 2 GPU(s) and finds 0" in report.longrepr[2]


def test_a_session_that_does_not_use_it_loads_next_to_nothing(pytester):
    pytester.makepyfile("""
        import sys

        def test_it():
            assert "rig.testing.plugin" in sys.modules
            assert not {"torch", "rig.launch", "msgspec", "psutil"} & set(sys.modules)
        """)
    pytester.runpytest_subprocess("--disable-plugin-autoload", "-p", "rig.testing.plugin").assert_outcomes(passed=1)


@pytest.mark.parametrize("mode", ["prepend", "importlib"])
def test_the_examples_in_the_manual_pass(pytester, mode):
    page = (Path(__file__).parents[2] / "docs/pytest.md").read_text()
    pytester.makepyfile(**{"deep/test_manual": "\n".join(re.findall(r"```python\n(.*?)```", page, re.S))})
    result = pytester.runpytest(f"--import-mode={mode}", *(["-k", "workload"] if mode == "prepend" else []))
    assert result.ret == 0
    result.stdout.fnmatch_lines(["rig: * ran on emulated GPUs"] if mode == "importlib" else [])


def test_a_workload_from_modules_that_only_pytest_can_import_runs_and_keeps_its_file_name(pytester):
    net = "import pytest, torch\nclass Net(torch.nn.Linear): pass\n@pytest.fixture\ndef net(): return Net"
    test = """
        import torch, rig

        def test_it(net, tmp_path):
            class Local(rig.Workload):
                def model(self): return net(2, 1)
                def optimizers(self, model): return torch.optim.SGD(model.parameters(), 0.1)
                def batch(self, step, rank, world_size): return torch.ones(2, 2)
                def loss(self, model, batch): assert len(batch) == 2; return model(batch).mean()

            class Broken(Local):
                def loss(self, model, batch): raise KeyError

            rig.run(Local(), steps=2, out=tmp_path / "a").raise_on_failure()
            assert rig.run(Broken(), steps=2, out=tmp_path / "b").findings[0].where == "test_it.py:11"
        """
    pytester.makepyfile(**{"a.b/conftest": net, "a.b/test_it": test})
    pytester.runpytest("--import-mode=importlib").assert_outcomes(passed=1)
