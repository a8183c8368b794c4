import json
import signal
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import pytest

from ratelab.cli import main
from support.by_hand import build_clusters
from support.echo import start_echo
from support.envoy import start_envoy
from support.limiter import Limiter, avoid_window_boundary
from support.redis_server import RedisServer


class Ended(NamedTuple):
    code: int
    text: str
    """Both streams."""

    @property
    def result(self):
        """Of a run with `--out run`."""
        return json.loads(Path("run/result.json").read_text())

    @property
    def checks(self):
        return {check["name"]: check["verdict"] for check in self.result["checks"]}

    @property
    def findings(self):
        return " ".join(self.result["findings"])


@pytest.fixture
def ratelab(tmp_path, monkeypatch, capsys):
    """The command line, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}

    def call(*words):
        code = main([str(word) for word in words])
        return Ended(code, "".join(capsys.readouterr()))

    yield call
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture(scope="module")
def api():
    with start_echo() as url:
        yield url


class Deployment(ExitStack):
    """Real services on loopback, which ratelab did not start."""

    def __init__(self, folder, api):
        super().__init__()
        self.folder, self.api = folder, api
        self.redis = self.enter_context(RedisServer(folder))

    def limiter(self, rules, **environment):
        settings = self.redis.environment | {"REDIS_COMMAND_TIMEOUT": "20s", "REDIS_TIMEOUT": "20s"} | environment
        started = self.enter_context(Limiter(self.folder, json.dumps(rules), **settings))
        started.wait_healthy()
        return started

    def envoy(self, listener, limiter_port):
        return self.enter_context(start_envoy(listener, clusters=build_clusters(self.api, limiter_port)))


@pytest.fixture
def deployment(tmp_path_factory, api):
    avoid_window_boundary(86400, margin=60)
    with Deployment(tmp_path_factory.mktemp("deployment"), api) as started:
        yield started
