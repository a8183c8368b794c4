import signal

import pytest

from ratelab.cli import main


@pytest.fixture
def ratelab(capsys, monkeypatch, tmp_path):
    """Run a command in this process and in `tmp_path`, and return its exit code, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # The test process keeps its handlers.
    return lambda *arguments: (main(list(map(str, arguments))), *capsys.readouterr())
