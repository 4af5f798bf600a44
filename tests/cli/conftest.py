from types import SimpleNamespace

import pytest

from rig.cli.main import main


@pytest.fixture
def command(capsys):
    """Runs the command line in this process."""

    def run(*arguments):
        code = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return run
