"""Fixtures: the command line in this process, and a deployment that ratelab did not provision."""

import json
import signal
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import pytest

from ratelab.cli import main
from support.echo import start_echo
from support.envoy import start_envoy
from support.envoy_config import build_clusters
from support.limiter import Limiter, avoid_window_boundary
from support.redis_server import RedisServer


class CommandResult(NamedTuple):
    code: int
    text: str
    """stdout and stderr."""

    @property
    def result(self):
        """The result of a run with `--out run`."""
        return json.loads(Path("run/result.json").read_text())

    @property
    def checks(self):
        return {check["name"]: check["verdict"] for check in self.result["checks"]}

    @property
    def findings(self):
        return " ".join(self.result["findings"])


@pytest.fixture
def ratelab(tmp_path, monkeypatch, capsys):
    """Runs the command line in an empty directory."""
    monkeypatch.chdir(tmp_path)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}

    def run_command(*arguments):
        code = main([str(word) for word in arguments])
        return CommandResult(code, "".join(capsys.readouterr()))

    yield run_command
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture(scope="module")
def api():
    with start_echo() as url:
        yield url


class ExternalStack(ExitStack):
    """Real services on loopback, which the test starts."""

    def __init__(self, directory, api):
        super().__init__()
        self.directory, self.api = directory, api
        self.redis = self.enter_context(RedisServer(directory))

    def start_limiter(self, rules, **environment):
        settings = self.redis.environment | {"REDIS_COMMAND_TIMEOUT": "20s", "REDIS_TIMEOUT": "20s"} | environment
        resource = self.enter_context(Limiter(self.directory, json.dumps(rules), **settings))
        resource.wait_healthy()
        return resource

    def start_envoy(self, listener, limiter_port):
        return self.enter_context(start_envoy(listener, clusters=build_clusters(self.api, limiter_port)))


@pytest.fixture
def deployment(tmp_path_factory, api):
    avoid_window_boundary(86400, margin=60)
    with ExternalStack(tmp_path_factory.mktemp("deployment"), api) as resource:
        yield resource
