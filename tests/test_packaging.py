"""The rig as users install it. Nothing is downloaded: the builds and the runs use this environment's packages."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PIP_INSTALL = [
    sys.executable,
    "-m",
    "pip",
    "install",
    "--no-deps",
    "--no-index",
    "--no-build-isolation",
    "--no-compile",
]

pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")


def run(*command, cwd, **variables):
    # A git hook's GIT_DIR and GIT_INDEX_FILE would point these commands at the checkout.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")} | variables
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def source(tmp_path):
    """The tracked files alone: a checkout's stale egg-info can hide a file that the build would miss."""
    copy = tmp_path / "source"
    for name in filter(None, run("git", "ls-files", "-z", cwd=ROOT).split("\0")):
        if os.path.lexists(ROOT / name):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    return copy


def wheel_from_sdist(source):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    (wheel,) = source.glob("dist/*.whl")
    return wheel


def git_url(source):
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Copy"]):
        run(*git, *arguments, cwd=source)
    return f"git+{source.as_uri()}"


def package_files(package):
    folders = os.walk(package, followlinks=True)
    return {Path(folder, name).relative_to(package) for folder, _, names in folders for name in names}


@pytest.mark.parametrize(("distribute", "compiles"), [(wheel_from_sdist, True), (git_url, False)])
def test_an_installed_copy_runs_outside_the_checkout(source, tmp_path, distribute, compiles):
    site, elsewhere = tmp_path / "site", tmp_path / "elsewhere"
    elsewhere.mkdir()
    tracked = package_files(source / "rig")
    run(*PIP_INSTALL, "--target", site, distribute(source), cwd=elsewhere, CC="no-such-compiler")
    built = {each.relative_to(site / "rig") for each in site.glob("rig/sparse/_kernel_*.abi3.so")}
    assert package_files(site / "rig") == tracked | built
    assert bool(built) == compiles

    # Marks that only the installed copy has: one in its configs, and one in code that only the training process runs.
    with (site / "rig/configs/scenario/spmm_dp.yaml").open("a") as scenario:
        scenario.write("\nseed: 8675309\n")
    with (site / "rig/workloads/spmm.py").open("a") as module:
        module.write(
            "\nimport pathlib\n_loss = Spmm.loss\n"
            f"Spmm.loss = lambda *args: (pathlib.Path({str(tmp_path / 'trained')!r}).touch(), _loss(*args))[1]\n"
        )
    run(sys.executable, "-m", "rig", "+scenario=spmm_dp", cwd=elsewhere, PYTHONPATH=str(site))
    (report,) = elsewhere.rglob("report.json")
    assert json.loads(report.read_text())["verdict"] == "pass"
    assert json.loads(report.read_text())["run"]["kernel"] in (("AVX2", "portable C") if compiles else ("torch",))
    assert "seed: 8675309" in report.with_name("config.yaml").read_text()
    assert (tmp_path / "trained").exists()
    assert "spmm_dp" in run(site / "bin/rig", "list", cwd=elsewhere, PYTHONPATH=str(site))
