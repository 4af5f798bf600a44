"""The requests that `rig check` and `rig watch` make from their flags."""

import shlex
from types import SimpleNamespace

import pytest

from rig.cli import script_command
from rig.cli.main import main


@pytest.fixture
def requests(monkeypatch, tmp_path):
    made = []
    (tmp_path / "train.py").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(script_command, "run", lambda request, _: made.append(request) or SimpleNamespace(exit_code=0))
    return made


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("check train.py --max-steps 9", (True, 20, False)),
        ("check --max-steps 2 --unprotected train.py", (True, 2, True)),
        ("watch train.py", (False, None, False)),
        ("watch --parity --unprotected --max-steps 2 train.py", (True, 2, True)),
    ],
)
def test_the_request_and_the_command_that_repeats_it(line, expected, requests):
    assert main(line.split()) == 0
    assert main(shlex.split(requests[0].command)[3:]) == 0
    first, again = requests
    assert ((first.parity, first.limit, first.unprotected), again) == (expected, first)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("check", "check needs a script"),
        ("check --max-steps 0 train.py", "--max-steps must be a whole number from 1"),
        ("check --every 2 train.py", "unknown flag --every"),
        ("check --light train.py", "unknown flag --light"),
        ("watch --light --every 2 train.py", "with --every some would never be read"),
        ("watch --unprotected train.py", "--unprotected needs --parity"),
    ],
)
def test_wrong_usage(line, message, requests, capsys):
    assert (main(line.split()), requests) == (2, [])
    assert message in capsys.readouterr().err
