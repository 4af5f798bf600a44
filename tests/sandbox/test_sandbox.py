"""Every write here aims at a folder that the test made, so a broken sandbox harms nothing."""

import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rig import sandbox
from rig.sandbox import landlock

pytestmark = pytest.mark.slow

USER, PROJECT_GROUP = 54320, 54321
IS_ROOT = os.geteuid() == 0
HELPERS = """
import errno, fcntl, multiprocessing, shutil, socket, subprocess, tempfile, threading
import multiprocessing.popen_fork, multiprocessing.shared_memory, multiprocessing.synchronize

def shell(command):
    return subprocess.run(command, shell=True, check=True, stdout=subprocess.PIPE, text=True).stdout

def fails(number, function, *arguments):
    try:
        function(*arguments)
    except OSError as error:
        return error.errno == number
    return False
"""


@functools.cache
def skip_reason(method, user):
    """Asks the kernel directly, since a fault in `find` must not skip the tests."""
    if user and not IS_ROOT:
        return "only root can change the user"
    if method == "landlock":
        try:
            return None if landlock._version() >= 3 else "Landlock is too old"
        except OSError:
            return "the kernel has no Landlock"
    unshare = ["unshare", "-m"] if IS_ROOT and not user else ["unshare", "-Urm"]
    trial = subprocess.run([*unshare, "grep", "-qw", "overlay", "/proc/filesystems"], user=user, check=False)
    return "the kernel offers no overlay in a namespace" if trial.returncode else None


def snapshot(folder):
    return {
        path: (path.lstat().st_mode, path.lstat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in [folder, *folder.rglob("*")]
    }


class Project:
    """A user's files, and a way to run code on them in a sandbox."""

    def __init__(self, base, user):
        self.base, self.user = base, user
        self.files, self.out, self.scratch = base / "my files,1:2", base / "out", base / "scratch"
        for folder in self.files / "old", self.files / "data", self.out, self.scratch:
            folder.mkdir(parents=True)
        for name in "log", "model.pt", "model.safetensors", "old/weights":
            (self.files / name).write_text("real")
        for path in base.rglob("*") if user else ():
            os.chown(path, user, user)
        base.chmod(0o777)

    def start(self, method, code, *, before="", after="", mount=""):
        if reason := skip_reason(method, self.user):
            pytest.skip(reason)
        if mount:
            if not IS_ROOT or skip_reason("overlay", None):
                pytest.skip("cannot mount")
            # Shared propagation, as under systemd, would show a leaked mount.
            before = f"mounts.unshare(); shell({'mount --make-rshared /; ' + mount!r})\n{textwrap.dedent(before)}"
        settings = {"method": method, "user": self.user, "scratch": str(self.scratch), "writable": [str(self.out)]}
        settings |= {"before": HELPERS + textwrap.dedent(before)}
        settings |= {"code": textwrap.dedent(code), "after": textwrap.dedent(after)}
        command = [sys.executable, Path(__file__).with_name("inside.py"), json.dumps(settings)]
        return subprocess.run(command, cwd=self.files, capture_output=True, text=True, check=False)

    def run(self, method, code, **keys):
        real = snapshot(self.files)
        result = self.start(method, code, **keys)
        assert result.returncode == 0, result.stderr
        assert snapshot(self.files) == real
        assert not self.scratch.exists()


@pytest.fixture(params=[None, USER], ids=["this user", "unprivileged"])
def project(request):
    if request.param and not IS_ROOT:
        pytest.skip("only root can change the user")
    # Another user cannot enter pytest's own folders.
    base = Path(tempfile.mkdtemp())
    yield Project(base, request.param)
    sandbox.remove(base)


@pytest.fixture
def shared_memory(project):
    folder = Path(tempfile.mkdtemp(dir="/dev/shm"))
    file = folder.with_suffix(".file")
    for path in file, folder / "file":
        path.write_text("real")
    for path in (folder, file, folder / "file") if project.user else ():
        os.chown(path, USER, USER)
    yield folder, file
    shutil.rmtree(folder)
    file.unlink()


def test_overlay_shows_changes_to_the_run_only(project):
    code = """
        assert (os.getuid(), os.getgid()) == ids
        with open("log", "a") as log:
            log.write(" more")
        os.truncate("model.pt", 1)
        os.chmod("model.pt", 0o600)
        os.replace("model.pt", "data/moved.pt")
        os.remove("model.safetensors")
        Path("old").rename("older")
        shell("mkdir -p new/deep && echo -n child > new/deep/file && mv older oldest")
        assert shell("cat log data/moved.pt oldest/weights new/deep/file") == "real morerrealchild"
        shutil.rmtree("oldest")
        os.mkdir("old")
        assert sorted(os.listdir()) == ["data", "log", "new", "old"] and not os.listdir("old")
        Path("../beside").write_text("private")
        Path("../out/journal").write_text("kept")
        assert not list(Path("../scratch").rglob("log"))
    """
    project.run("overlay", code, before=f"ids = {(USER, USER) if project.user else (os.getuid(), os.getgid())}")
    assert (project.out / "journal").read_text() == "kept"
    assert not (project.base / "beside").exists()


def test_landlock_makes_changes_fail(project):
    code = """
        for call in [
            (open, "log", "a"), (open, "new", "w"), (os.truncate, "log", 0), (os.open, "log", os.O_TRUNC),
            (os.remove, "log"), (os.rename, "old", "older"), (os.rename, "log", "../out/log"), (os.mkdir, "new"),
            (os.rmdir, "data"), (os.symlink, "log", "link"), (os.mkfifo, "pipe"),
        ]:
            assert fails(errno.EACCES, *call), call
        assert fails(errno.EXDEV, os.link, "log", "../out/log")
        assert shell("echo more >> log || cat log") == "real"
        shell('mkdir ../out/a && echo -n kept > ../out/a/journal && touch "$TRITON_CACHE_DIR/kernel"')
        os.rename("../out/a/journal", "../out/journal")
    """
    project.run("landlock", code)
    assert (project.out / "journal").read_text() == "kept"


@pytest.mark.parametrize("method", ["overlay", "landlock"])
def test_what_a_run_needs_still_works(project, method):
    code = """
        shell("echo > /dev/null && head -c1 /dev/urandom > $(mktemp -p ../out) && ls /sys/kernel")
        assert "TRACKIO_SPACE_ID" not in os.environ
        Path("/proc/self/comm").write_text("rank")
        with socket.create_server(("127.0.0.1", 0)) as server:
            socket.create_connection(server.getsockname()).close()
        socket.socket(socket.AF_UNIX).connect("../daemon")

        def rank():
            other = multiprocessing.shared_memory.SharedMemory(memory.name)
            other.buf[0] = fails(errno.EAGAIN, fcntl.flock, open(lock.name), fcntl.LOCK_EX | fcntl.LOCK_NB)
            done.set()

        context = multiprocessing.get_context("fork")
        multiprocessing.resource_tracker.register = multiprocessing.resource_tracker.unregister = lambda *_: None
        memory, done = multiprocessing.shared_memory.SharedMemory(create=True, size=8), context.Event()
        with tempfile.NamedTemporaryFile() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            context.Process(target=rank).start()
            assert done.wait(60) and memory.buf[0] == 1
        memory.unlink()
    """
    before = """
        os.environ["TRACKIO_SPACE_ID"] = "team/space"
        tempfile.gettempdir()
        daemon = socket.create_server(str(Path("../daemon").resolve()), family=socket.AF_UNIX)
        os.chmod("../daemon", 0o777)
    """
    project.run(method, code, before=before)


@pytest.mark.parametrize("project", [USER if IS_ROOT else None], indirect=True)
@pytest.mark.parametrize("method", ["overlay", "landlock"])
def test_native_writes(project, method):
    pytest.importorskip("safetensors")
    before = """
        import safetensors.torch, torch, torch.utils.serialization
        weights = {"weight": torch.arange(3.0)}
    """
    code = """
        for name, save, load in [
            ("model.safetensors", safetensors.torch.save_file, safetensors.torch.load_file),
            ("model.pt", torch.save, torch.load),
        ]:
            if os.fork() == 0:
                save(weights, name)
                os._exit(0)
            saved = os.wait()[1] == 0
            assert saved == (settings["method"] == "overlay")
            assert not saved or load(name)["weight"].tolist() == [0, 1, 2]
        assert weights["weight"].share_memory_().is_shared()
    """
    project.run(method, code, before=before)


def test_overlay_protects_files_in_shared_memory(project, shared_memory):
    folder, file = shared_memory
    code = f"""
        for name in {str(file)!r}, {str(folder / "file")!r}:
            assert shell(f"echo -n more >> {{name}} && cat {{name}} && rm {{name}}") == "realmore"
        assert shell("stat -f -c %T /dev/shm") == "tmpfs\\n"
    """
    project.run("overlay", code)
    assert file.read_text() == (folder / "file").read_text() == "real"


def test_overlay_covers_nested_mounts_and_mounted_files(project):
    mount = """
        set -e; mount -t tmpfs -o nosuid,nodev,noexec,noatime none data; mkdir data/hidden 'data/in ner'
        mount -t tmpfs none data/hidden; mount -t tmpfs none data; mkdir 'data/in ner' data/fixed
        mount -t tmpfs none 'data/in ner'; mount -t tmpfs -o ro none data/fixed; mount --bind log model.pt
        echo -n real | tee data/file 'data/in ner/file'; chmod 666 data/file 'data/in ner/file'
    """
    code = """
        for name in "log", "data/file", "data/in ner/file":
            assert shell(f"echo -n + >> '{name}'; cat '{name}'") == "real+"
        shell("rm data/file old/weights && mkdir new data/new")
        assert fails(errno.EROFS, open, "model.pt", "a") and fails(errno.EROFS, os.mkdir, "data/fixed/new")
    """
    after = 'assert shell("cat data/file data/in*/file; ls data") == "realrealfile\\nfixed\\nin ner\\n"'
    project.run("overlay", code, mount=mount, after=after)


def test_overlay_on_overlays(project):
    """As in a container, the files and the scratch folder are on an overlay. The kernel stacks only two of them."""
    mount = """
        set -e; cd ..; mkdir layers; mount -t tmpfs none layers; cd layers; mkdir -m 777 0 u1 w1 1 u2 w2 2
        echo -n real > 0/file; chmod 666 0/file; mkdir -m 777 0/scratch
        mount -t overlay -o lowerdir=0,upperdir=u1,workdir=w1 none 1
        mount -t overlay -o lowerdir=1,upperdir=u2,workdir=w2,nosuid,nodev none 2
    """
    before = """
        os.rmdir(settings["scratch"])
        settings["scratch"] = "../layers/1/scratch"
        os.chown(settings["scratch"], settings["user"] or 0, settings["user"] or 0)
    """
    code = """
        assert shell("cd ../layers; echo -n + >> 1/file; cat 1/file 2/file") == "real+real"
        assert fails(errno.EROFS, open, "../layers/2/file", "a")
    """
    after = 'assert shell("cd ../layers; cat 0/file 1/file 2/file") == "real" * 3'
    project.run("overlay", code, mount=mount, before=before, after=after)


@pytest.mark.parametrize("project", [USER], indirect=True)
def test_overlay_keeps_the_rights_of_a_group_member(project):
    for path in project.files, *project.files.rglob("*"):
        os.chown(path, 0, PROJECT_GROUP)
        path.chmod(0o2770 if path.is_dir() else 0o660)
    os.chown(project.files / "model.pt", USER, USER)
    (project.files / "model.pt").chmod(0o400)
    (project.files / "data").chmod(0o750)
    code = """
        assert shell("echo -n + >> log; echo -n new > old/weights; mkdir old/new; cat log old/weights") == "real+new"
        assert fails(errno.EACCES, os.mkdir, "data/new") and fails(errno.EACCES, open, "model.pt", "a")
    """
    project.run("overlay", code)


@pytest.mark.parametrize(
    ("before", "reason"),
    [
        ("sandbox.overlay.mounts.make_read_only = lambda *_: None", "is still writable"),
        ("sandbox.overlay.mounts.make_read_only = lambda *_: os.stat('absent')", "No such file"),
    ],
)
@pytest.mark.parametrize("project", [None], indirect=True)
def test_a_mount_that_stays_writable_stops_the_run(project, before, reason):
    result = project.start("overlay", "print('ran')", mount="mount --bind log model.pt", before=before)
    assert "CannotStart: Cannot protect your files with overlay" in result.stderr
    assert reason in result.stderr
    assert not result.stdout


@pytest.mark.parametrize(
    ("before", "reason"),
    [
        ("sandbox.landlock._version = lambda: 2", "cannot stop the truncation"),
        ("os.chdir('/dev/shm')", "the working directory is in /dev/shm"),
        ("settings['writable'] = ['absent']", "absent"),
        ("os.register_at_fork(after_in_child=threading.Thread(target=signal.pause, daemon=True).start)", "2 threads"),
    ],
)
@pytest.mark.parametrize("project", [None], indirect=True)
def test_refusals(project, before, reason):
    result = project.start("landlock", "print('ran')", before=f"import signal; {before}")
    assert "CannotStart" in result.stderr
    assert reason in result.stderr
    assert not result.stdout


def test_find_from_a_thread_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    best = next((method for method in ("overlay", "landlock") if not skip_reason(method, None)), None)
    with ThreadPoolExecutor() as pool:
        assert pool.submit(sandbox.find).result() == best
    assert not list(tmp_path.iterdir())


def test_find_rejects_a_method_that_fails_or_does_not_protect(monkeypatch):
    trial = sandbox._TRIAL
    monkeypatch.setattr(sandbox, "_TRIAL", trial.replace("enter(method", "(method"))
    assert sandbox.find() is None
    monkeypatch.setattr(sandbox, "_TRIAL", f"import sys; assert 'overlay' not in sys.argv{trial}")
    assert sandbox.find() == (None if skip_reason("landlock", None) else "landlock")


def test_remove_does_not_follow_links(tmp_path):
    (tmp_path / "scratch" / "work").mkdir(parents=True)
    (tmp_path / "kept").mkdir()
    (tmp_path / "kept" / "file").touch()
    (tmp_path / "scratch" / "work" / "link").symlink_to(tmp_path / "kept")
    (tmp_path / "scratch" / "work").chmod(0)
    sandbox.remove(tmp_path / "scratch")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["file", "kept"]
