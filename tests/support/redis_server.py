"""A real Redis, or a Sentinel, on a port of its own."""

import signal
import subprocess

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from ratelab.provision.artifacts import fetch_redis
from support.waiting import reserve_ports, wait_until


def get_redis_program(name):
    """Return the path of redis-server or redis-cli in the pinned build."""
    return fetch_redis("redis") / "bin" / name


class RedisServer:
    """A context manager. `options` go to redis-server; `password` is only for `client`."""

    def __init__(self, directory, *options, password=None, port=None):
        self.port = port or reserve_ports(1)[0]
        self.command = [
            get_redis_program("redis-server"),
            *map(str, options),
            "--port",
            str(self.port),
            "--bind",
            "127.0.0.1",
        ]
        self.command += ["--dir", str(directory), "--logfile", f"redis-{self.port}.log", "--save", ""]
        self.client = redis.Redis(
            "127.0.0.1", self.port, password=password, decode_responses=True, retry=Retry(NoBackoff(), 1), protocol=2
        )

    @property
    def environment(self):
        """The variables that point a limiter at this server."""
        return {"REDIS_SOCKET_TYPE": "tcp", "REDIS_URL": f"127.0.0.1:{self.port}"}

    def start(self):
        self.process = subprocess.Popen(self.command)
        wait_until(self.client.ping)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.client.close()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
