"""`--multirun` on this machine, and what `launcher=slurm` does before it needs a cluster."""

import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import rig
from rig.cli import sweep
from rig.config.compose import compose, scenarios
from rig.config.sweep import expand
from rig.search import manifest
from tests.clusters.needs import wait_until
from tests.clusters.workloads import TARGET
from tests.toys import Toy

ROOT = Path(__file__).parents[2]
DRY = ["launcher=slurm", "slurm.dry_run=true", "slurm.setup=module load cuda", "out=out"]


@pytest.fixture(autouse=True)
def _in_a_folder_without_slurm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))


def outcomes():
    return [cell["outcome"] for cell in json.loads(Path("out/report.json").read_text())["cells"]]


def test_hydras_forms_of_a_sweep():
    assert [each.config.scenario for each in expand(["+scenario=glob(*)"])] == list(scenarios())
    variants = expand(["+scenario=glob(d*p,exclude=dup*)", "seed=shuffle(range(2))", "+workload.x=[1,2],'a, b',null"])
    assert [(each.config.seed, each.config.workload["x"]) for each in variants] == [
        (seed, x) for seed in (0, 1) for x in ([1, 2], "a, b", None)
    ]


def test_a_clock_in_out_and_a_time_limit_in_a_file(tmp_path):
    assert len(expand(["+scenario=spmm_dp", "seed=1,2", "out=${now:%f}"])) == 2
    (tmp_path / "scenario").mkdir()
    (tmp_path / "scenario/long.yaml").write_text("defaults: [spmm_dp, _self_]\nslurm: {time: 1:30:00}")
    slurm = compose(["+scenario=long", "slurm.partition=a,b"], [tmp_path]).slurm
    assert (slurm["time"], slurm["partition"]) == ("1:30:00", "a,b")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("seed=range(1000000000000)", "limit of 10,000"),
        ("seed=shuffle(range(1000000000000))", "limit of 10,000"),
        ("seed=range(1000) steps=range(1,1001)", "1,000,000 cells, and the limit is 10,000"),
        ("seed=sort(range(1000000000000))", "limit of 10,000"),
        ("timeout=range(1,2,1e-12)", "limit of 10,000"),
        ("world_size=2,1000000000", "from 1 to 1024"),
        ("seed=range(0,9,0)", "step"),
        ("timeout=range(1,9,0.0)", "step"),
        ("slurm.options.job-name=a,b", "has a comma"),
        ("timeout=range(1,nan)", "finite"),
        ("description=caf\udce9", "not UTF-8"),
        ("seed=range(0)", "no values"),
        ("seed=interval(0,1)", "Use range()"),
        ("seed=glob(*)", "no group"),
        ("workload=glob(zz*)", "matches nothing"),
        ("seed=1,2 seed=3", "given again"),
        ("out=a,b", "cannot be swept"),
        ("seed=1,2 out=o${seed}", "out differs"),
        ("+scenaro=a,b", "Did you mean 'scenario'?"),
        ("dtype=fp32,fp8", "in the cell dtype=fp8"),
        ("world_size=2,65", "in the cell world_size=65"),
        pytest.param("workload._target_=tests.toys.Toy,tests.toys.Toi", "Toi does not import", marks=pytest.mark.slow),
        ("expect=[],[run.crsh]", "run.crsh"),
        ("launcher=slurm", "sbatch is not on PATH"),
        ("slurm.partiton=gpu", "Did you mean 'partition'?"),
        ("slurm.time=soon", "slurm.time must be minutes"),
        ("slurm.options.array=1", "--array"),
        ("slurm.options.mem=1G", "Set slurm.mem"),
        ("slurm.dry_run=true", "needs launcher=slurm"),
        ("launcher=slurm slurm.dry_run=true slurm.gpus=1", "fewer than world_size=2"),
    ],
)
def test_a_wrong_sweep_starts_nothing(arguments, words, command, tmp_path):
    result = command("--multirun", "+scenario=spmm_ddp", *arguments.split())
    assert (result.code, result.out, list(tmp_path.iterdir())) == (2, "", [])
    assert words in result.err


@pytest.mark.slow
def test_cells_go_on_after_a_failure_and_only_open_ones_run_again(command):
    sweep = ["--multirun", TARGET, "+workload.act=drift,killed,pass", "steps=4", "out=out"]
    assert (command(*sweep).code, outcomes()) == (1, ["fail", "incomplete", "pass"])
    before = [path.read_bytes() for path in sorted(Path("out").glob("*/run.json"))]
    assert command(*sweep).code == 1
    after = [path.read_bytes() for path in sorted(Path("out").glob("*/run.json"))]
    assert [old == new for old, new in zip(before, after, strict=True)] == [True, False, True]
    assert len(list(Path("out/earlier").glob("1-*/try-0/attempt-0"))) == 1
    refused = command(*sweep, "seed=5")
    assert (refused.code, "different sweep" in refused.err, "seed=0" in refused.err) == (2, True, True)
    assert "holds another run" in command("+scenario=spmm_dp", "out=out").err


@pytest.mark.slow
def test_an_interrupt_ends_the_sweep_and_a_running_one_is_not_entered(command, tmp_path):
    sweep = ["-m", TARGET, "+workload.act=hang,pass", f"+workload.notes={tmp_path}", f"out={tmp_path}/out"]
    with subprocess.Popen([sys.executable, "-m", "rig", *sweep], cwd=ROOT, stdout=subprocess.DEVNULL) as launcher:
        try:
            wait_until(Path("hang-1.host").exists)
            (live,) = Path("out").glob("0-*")
            stored = (live / "report.json").read_bytes()
            looked = command("report", live)
            assert (looked.code, "has not ended" in looked.out, "up to step 1." in looked.out) == (3, True, True)
            assert (live / "report.json").read_bytes() == stored
            assert "still running" in command(*sweep).err
            assert outcomes() == ["incomplete", "incomplete"]
        finally:
            launcher.send_signal(signal.SIGTERM)
    assert (launcher.returncode, outcomes()) == (3, ["incomplete", "incomplete"])
    assert not Path("pass-0.host").exists()


def test_a_sweep_does_not_start_over_somebody_elses_page(command, tmp_path):
    Path("report.html").write_text("mine")
    result = command("-m", "+scenario=spmm_ddp", "out=.")
    assert (result.code, [path.read_text() for path in tmp_path.iterdir()]) == (2, ["mine"])
    assert "out: the rig did not write" in result.err


def test_a_login_node_needs_no_gpu_and_a_single_run_is_no_sweep(command):
    run = ["+scenario=spmm_ddp", "device=cuda", "world_size=64", "launcher=slurm", "slurm.dry_run=true", "out=out"]
    assert command(*run).code == 0
    assert "a different run: it has seed=0, and this one seed=1" in command(*run, "seed=1").err
    assert "only one of the two has --multirun" in command("-m", *run).err


def test_a_cell_is_composed_once(command, tmp_path):
    (file := tmp_path / "conf/scenario/mine.yaml").parent.mkdir(parents=True)
    file.write_text("workload: {_target_: a.B, sizes: {1: .inf}, raw: '\\${kept}', word: 'no'}\nsteps: 3")
    (composed,) = expand(["+scenario=mine"], [tmp_path / "conf"])
    assert command("-m", "-cd", "conf", "+scenario=mine", *DRY).code == 0
    file.unlink()
    sweep = manifest.SweepFolder(tmp_path / "out")
    config = sweep.config(sweep.load().cells[0])
    assert (config.workload, config.steps) == (composed.config.workload, 3)


def requests():
    scripts = [path.read_text() for path in sorted(Path("out/slurm").glob("array-*.sbatch"))]
    return [" ".join(re.findall(r"#SBATCH --((?:array|ntasks|nodes|gpus|gres).*)", text)) for text in scripts]


def test_one_array_for_each_shape(command):
    result = command("-m", "+scenario=spmm_dp,spmm_ddp", "device=auto,virtual", "seed=1,2", *DRY, "slurm.throttle=5")
    assert (result.code, "8 cells in 4 job arrays" in result.out) == (0, True)
    assert requests() == [
        "array=0-1%5 ntasks=1 nodes=1 gres=gpu:4",
        "array=0-1%5 ntasks=1 nodes=1",
        "array=0-1%5 ntasks=2 gpus-per-task=1",
        "array=0-1%5 ntasks=2",
    ]


def test_every_option_reaches_the_script(command):
    keys = "partition=p account=a qos=q time=1-0:30 mem=4G constraint=x&y cpus_per_task=3 nodes=2 gpus=a100"
    further = ["slurm.options.exclusive=true", "slurm.options.mail-user=me@example.org"]
    assert (
        command("+scenario=spmm_ddp", "world_size=4", *DRY, *(f"slurm.{k}" for k in keys.split()), *further).code == 0
    )
    assert requests() == ["array=0-0 ntasks=4 nodes=2 ntasks-per-node=2 gpus-per-task=a100:1"]
    script, closing = (Path(f"out/slurm/{name}.sbatch").read_text() for name in ("array-0", "report"))
    wanted = 'partition=p account=a qos=q time=1-0:30 mem=4G constraint="x&y" cpus-per-task=3 exclusive'
    assert [option for option in wanted.split() if f"\n#SBATCH --{option}\n" not in script] == []
    assert "\nmodule load cuda\n" in script
    assert ("--account=a" in closing, "gpu" in closing.partition("--output")[2].partition("set -e")[0]) == (True, False)


def test_slurm_refuses_an_instance():
    with pytest.raises(rig.UsageError, match="cannot take a Workload instance"):
        rig.run(Toy(), launcher="slurm")


def test_the_log_gives_the_reason_once_slurm_has_forgotten(command, tmp_path):
    shutil.copytree(ROOT / "tests/samples/sweep-format-1", "out")
    result = command("report", "out")
    assert (result.code, outcomes()) == (3, ["pass", "incomplete"])
    assert "reached its time limit" in result.out
    assert "Raise `slurm.time`" in Path("out/report.html").read_text()


def test_the_merged_report_keeps_its_keys(command):
    sample = ROOT / "tests/samples/sweep-format-1"
    assert command("report", sample, "--to", "out").code == 3
    old, new = (json.loads((folder / "report.json").read_text()) for folder in (sample, Path("out")))
    assert {key: new[key] for key in old if key != "cells"} | {"cells": old["cells"]} == old
    assert old["cells"][0].keys() <= new["cells"][0].keys()


def test_an_older_manifest_that_lacks_a_key_means_its_default(command):
    sweep = ["-m", "+scenario=spmm_dp", *DRY]
    command(*sweep)
    path = Path("out/sweep.json")
    path.write_text(path.read_text().replace("seed: 0\\n", ""))
    assert ("seed" in path.read_text(), command(*sweep).code) == (False, 0)
    assert "has seed=0, and this one seed=1" in command(*sweep, "seed=1").err


def test_the_manuals_sweeps_are_valid():
    lines = re.findall(r"^python -m rig (.*)", (ROOT / "docs/clusters.md").read_text(), re.MULTILINE)
    assert lines
    for line in lines:
        assert expand([word for word in shlex.split(line) if word != "--multirun"])


def test_a_sharded_strategy_gets_one_task_and_one_gpu_for_each_rank(command):
    assert command("-m", "+scenario=dlrm_torchrec", "strategy=fsdp,torchrec", "world_size=2,4", *DRY).code == 0
    for number, ranks in enumerate((2, 4)):
        script = Path(f"out/slurm/array-{number}.sbatch").read_text()
        assert {f"#SBATCH --ntasks={ranks}", "#SBATCH --gpus-per-task=1", "#SBATCH --array=0-1"} <= {
            *script.split("\n")
        }


def test_a_pattern_leaves_out_the_scenarios_that_need_a_missing_torchrec(monkeypatch, capsys):
    def kept(*overrides):
        return [each.config.scenario for each in sweep._runnable(expand(overrides))]

    monkeypatch.setattr(sweep, "find_spec", lambda name: None)
    assert kept("+scenario=glob(dlrm*)") == ["dlrm_ddp"]
    assert "leaves out dlrm_torchrec" in capsys.readouterr().err
    assert len(kept("+scenario=dlrm_ddp,dlrm_torchrec")) == len(kept("+scenario=glob(dlrm*)", *DRY)) == 2
    assert len(kept("+scenario=glob(dlrm*)", "strategy=ddp,torchrec")) == 4
