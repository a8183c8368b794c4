"""A real limiter process, the bundled one or envoyproxy/ratelimit, on reserved ports."""

import os
import subprocess
import sys
import time

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from support.waiting import reserve_ports, wait_until

BUNDLED = (sys.executable, "-m", "ratelab.limiter")


def get_upstream_command():
    """The command of envoyproxy/ratelimit. Without it, the test is skipped."""
    return (os.environ.get("RATELIMIT_BINARY") or pytest.skip("RATELIMIT_BINARY does not name envoyproxy/ratelimit"),)


def create_certificate(directory):
    """Return the files of a self-signed certificate and its key, without the keyUsage that strict checks demand."""
    cert, key = directory / "cert.pem", directory / "key.pem"
    options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    options += " -addext subjectAltName=IP:127.0.0.1,DNS:test.example"
    subprocess.run(["openssl", *options.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    return cert, key


def avoid_window_boundary(length=3600, margin=20):
    """Sleep if necessary, so that the next `margin` seconds fall in one fixed window."""
    if (remaining := length - time.time() % length) < margin:
        time.sleep(remaining)


def build_limit_request(domain="edge", **entries):
    """A request with one descriptor for each keyword."""
    return {
        "domain": domain,
        "descriptors": [{"entries": [{"key": key, "value": value}]} for key, value in entries.items()],
    }


def parse_samples(text):
    # Given the TYPE comments, the parser would append `_total` to the names of counters that lack it.
    sample_lines = "\n".join(line for line in text.split("\n") if not line.startswith("#"))
    return [sample for family in text_string_to_metric_families(sample_lines) for sample in family.samples]


def format_series(name, labels):
    pairs = ",".join(f'{label}="{value}"' for label, value in sorted(labels.items()))
    return f"{name}{{{pairs}}}" if pairs else name


class Limiter:
    """A context manager. `rules` is the text of one file, or several by name; keywords are the environment."""

    def __init__(self, directory, rules, command=BUNDLED, **environment):
        self.port, self.grpc_port, self.debug_port, self.metrics_port = reserve_ports(4)
        self.command, self.config = command, directory / str(self.port) / "config"
        self.config.mkdir(parents=True)
        self.stdout, self.stderr = self.config.with_name("stdout"), self.config.with_name("stderr")
        for name, text in (rules if isinstance(rules, dict) else {"rules.yaml": rules}).items():
            self.write(text, name)
        self.environment = dict.fromkeys(("HOST", "GRPC_HOST", "DEBUG_HOST"), "127.0.0.1") | {
            "PORT": self.port,
            "GRPC_PORT": self.grpc_port,
            "DEBUG_PORT": self.debug_port,
            "PROMETHEUS_ADDR": f"127.0.0.1:{self.metrics_port}",
            "USE_PROMETHEUS": "true",
            "USE_STATSD": "false",
            "RUNTIME_ROOT": self.config.parent,
            "RUNTIME_SUBDIRECTORY": ".",
            "RUNTIME_WATCH_ROOT": "false",
            "REDIS_HEALTH_CHECK_ACTIVE_CONNECTION": command == BUNDLED,
            "REDIS_COMMAND_TIMEOUT": "20s",  # a busy machine must not fail a test
            **environment,
        }
        self.http = requests.Session()
        self.http.trust_env = False

    def write(self, text, name="rules.yaml"):
        temporary_file = self.config.with_name("draft")
        temporary_file.write_text(text)
        temporary_file.rename(self.config / name)

    def spawn(self):
        environment = {name: str(value) for name, value in self.environment.items()}
        with self.stdout.open("a") as stdout, self.stderr.open("a") as stderr:
            self.process = subprocess.Popen(self.command, env=environment, stdout=stdout, stderr=stderr)
        return self.process

    def __enter__(self):
        self.spawn()
        wait_until(lambda: self.process.poll() is not None or self.get_health())
        assert self.process.poll() is None, self.stderr.read_text()
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.http.close()

    def get(self, port, path):
        return self.http.get(f"http://127.0.0.1:{port}{path}", timeout=30)

    def get_health(self):
        response = self.get(self.port, "/healthcheck")
        return response.status_code, response.text

    def wait_healthy(self):
        wait_until(lambda: self.get_health() == (200, "OK"))

    def get_runtime(self):
        return self.get(self.debug_port, "/admin/runtime").json()

    def get_listing(self):
        return sorted(self.get(self.debug_port, "/rlconfig").text.splitlines())

    def get_metrics(self):
        """Values by series, written as `name{label="value"}` with sorted labels."""
        samples = parse_samples(self.get(self.metrics_port, "/metrics").text)
        return {format_series(sample.name, sample.labels): sample.value for sample in samples}

    def post_json(self, body):
        return self.http.post(f"http://127.0.0.1:{self.port}/json", json=body, timeout=30)

    def send_requests(self, count, **entries):
        return [self.post_json(build_limit_request(**entries)).status_code for _ in range(count)]
