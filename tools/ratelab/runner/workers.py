"""Runs Locust workers on the load hosts. Their reports stream into a directory on the controller."""

import json
import os
import secrets
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from ratelab.errors import LabError
from ratelab.lab.host import Host, get_controller_host
from ratelab.load.launcher import TOKEN_BYTES
from ratelab.load.record import WRITE_ERROR_EXIT_BASE
from ratelab.scenario.load_plan import build_load_plan
from ratelab.scenario.traffic import Traffic
from ratelab.storage.recording import LoadManifest, ReportReader, Rows, WorkerState, get_reports_path

READY_TIMEOUT = 120
EXIT_TIMEOUT = 5
POLL_INTERVAL = 0.01
SSH_ERROR_STATUS = 255
MAX_SESSIONS = 6  # Workers on a host that get an SSH session each. By default, sshd allows ten sessions in all.
_WORKER_ARGUMENTS, _LAUNCHER_ARGUMENTS = ("-m", "ratelab.load"), ("-m", "ratelab.load.launcher")


@contextmanager
def _convert_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LabError(f"cannot write {path}: {error.strerror}") from error


class LocustProcess:
    """A worker or the master. It reads commands from its standard input, and exits at end of file."""

    def __init__(self, host: Host, reports_path: Path, arguments: Sequence[object] = _WORKER_ARGUMENTS) -> None:
        self.host = host
        self.reports = ReportReader(reports_path)
        self._log_path = reports_path.with_suffix(".log")
        with ExitStack() as files:
            with _convert_write_errors(reports_path):
                reports, log = (files.enter_context(path.open("wb")) for path in (reports_path, self._log_path))
            self.process = host.spawn_process([*host.python_command, *arguments], reports, log)

    def send_command(self, **fields: object) -> None:
        self.write_input(json.dumps(fields).encode() + b"\n")

    def write_input(self, data: bytes) -> None:
        assert self.process.stdin
        with suppress(BrokenPipeError):  # The recording shows that the process died.
            self.process.stdin.write(data)
            self.process.stdin.flush()

    def read_first_report(self) -> dict[str, Any]:
        deadline = time.monotonic() + READY_TIMEOUT
        while not (report := next(iter(self.reports), None)):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.check_write_error()
                last_lines = "\n".join(self._log_path.read_text(errors="replace").splitlines()[-10:])
                raise LabError(f"Locust did not start on {self.host.name}.\n{last_lines}".strip())
            time.sleep(POLL_INTERVAL)
        return report

    def check_write_error(self) -> None:
        """Raise LabError if the process exited because it could not write its reports."""
        if WRITE_ERROR_EXIT_BASE < (status := self.process.poll() or 0) < SSH_ERROR_STATUS:
            # A worker behind SSH sees only a broken pipe, so the free space is part of the message.
            path, cause = self.reports.path, os.strerror(status - WRITE_ERROR_EXIT_BASE)
            free_bytes = shutil.disk_usage(path.parent).free
            fix = "Free some disk space, or choose another directory with --out."
            raise LabError(f"cannot write {path}: {cause} ({free_bytes:,} bytes free). {fix}")

    def close_stdin(self) -> None:
        assert self.process.stdin
        with suppress(BrokenPipeError):
            self.process.stdin.close()

    def terminate(self) -> None:
        self.close_stdin()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(EXIT_TIMEOUT)
        self.process.kill()
        self.process.wait()


class LoadGenerator:
    """A context manager. Entering starts the workers and waits until all are connected; exiting stops them."""

    def __init__(
        self,
        traffic: Traffic,
        listeners: list[str],
        hosts: list[Host],
        directory: Path,
        request_ids: bool = False,
        limiter_requests: Sequence[bytes] = (),
    ) -> None:
        """`listeners` are URLs that the load hosts can reach. `request_ids` adds `x-ratelab-id` to each request.

        With `limiter_requests`, one for each class, the listeners are limiters.
        """
        worker_count = (traffic.workers or len(hosts)) if traffic.rate else 1
        self.pids: list[int] = []
        """Each worker's process id on its host."""
        plan = replace(build_load_plan(traffic, listeners), workers=worker_count, request_ids=request_ids)
        self._plan = replace(plan, limiter_requests=[request.hex() for request in limiter_requests])
        self._hosts = [hosts[index % len(hosts)] for index in range(worker_count)]
        self._directory = directory
        self._manifest = LoadManifest(self._plan.schedule)
        self._workers: list[LocustProcess] = []
        self._processes = ExitStack()
        self._launchers: dict[Host, tuple[str, int]] = {}
        self._token = secrets.token_bytes(TOKEN_BYTES)

    def __enter__(self) -> Self:
        with _convert_write_errors(self._directory):
            self._directory.mkdir(parents=True, exist_ok=True)
        with self._processes:
            clock_offsets = {host: host.measure_clock_offset() for host in dict.fromkeys(self._hosts)}
            for index, host in enumerate(self._hosts):
                self._workers.append(self._spawn_worker(host, index))
                self._manifest.workers.append(WorkerState(host.name, *clock_offsets[host]))
            self._write_manifest()
            master_ports = self._start_master() if len(self._workers) > 1 else {}
            for index, worker in enumerate(self._workers):
                plan = asdict(replace(self._plan, worker=index))
                worker.send_command(plan=plan, master_port=master_ports.get(worker.host))
            self.pids = [self._wait_until_connected(worker) for worker in self._workers]
            self._processes = self._processes.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.close_stdin()
        self._processes.close()

    def start(self, at: float) -> None:
        """Start the schedule at this wall time on the controller's clock."""
        self._manifest.start = at
        self._write_manifest()
        for worker, state in zip(self._workers, self._manifest.workers, strict=True):
            worker.send_command(start=at + state.clock_offset)

    def stop(self) -> None:
        """Stop sending. The workers still wait for pending responses."""
        for worker in self._workers:
            worker.send_command(stop=True)

    def wait(self, timeout: float) -> bool:
        """Return whether every worker exited within `timeout` seconds. Raises LabError if one could not write."""
        deadline = time.monotonic() + timeout
        with suppress(subprocess.TimeoutExpired):
            for worker in self._workers:
                worker.process.wait(max(0, deadline - time.monotonic()))
        have_exited = all(worker.process.poll() is not None for worker in self._workers)
        for worker in self._workers:
            worker.check_write_error()
        return have_exited

    def read_new_rows(self) -> Rows:
        """Return the rows that were recorded since the last call."""
        batches = [b"".join(report.get("rows", b"") for report in worker.reports) for worker in self._workers]
        return np.concatenate([self._manifest.convert_records(index, batch) for index, batch in enumerate(batches)])

    def _write_manifest(self) -> None:
        with _convert_write_errors(self._directory):
            self._manifest.write(self._directory)

    def _spawn_worker(self, host: Host, index: int) -> LocustProcess:
        reports_path = get_reports_path(self._directory, index)
        if self._hosts[:index].count(host) < MAX_SESSIONS:
            return self._spawn_process(host, reports_path)
        if host not in self._launchers:
            arguments = [*_LAUNCHER_ARGUMENTS, "serve", *host.python_command, *_WORKER_ARGUMENTS]
            launcher = self._spawn_process(host, self._directory / f"launcher-{index + 1}.records", arguments)
            launcher.write_input(self._token)
            self._launchers[host] = host.forward_local_port("127.0.0.1", launcher.read_first_report()["port"])
        arguments = [*_LAUNCHER_ARGUMENTS, "connect", *map(str, self._launchers[host])]
        worker = self._spawn_process(get_controller_host(), reports_path, arguments)
        worker.write_input(self._token)
        worker.host = host
        return worker

    def _spawn_process(
        self, host: Host, reports_path: Path, arguments: Sequence[object] = _WORKER_ARGUMENTS
    ) -> LocustProcess:
        process = LocustProcess(host, reports_path, arguments)
        self._processes.callback(process.terminate)
        return process

    def _start_master(self) -> dict[Host, int]:
        """Return the port on each host that leads to the master."""
        master = self._spawn_process(get_controller_host(), self._directory / "master.records")
        master.send_command(workers=len(self._workers))
        port = master.read_first_report()["port"]
        return {host: host.forward_remote_port(port) for host in dict.fromkeys(self._hosts)}

    def _wait_until_connected(self, worker: LocustProcess) -> int:
        """Return the worker's pid. A scenario may stop some listeners, but not all, and none may fail TLS."""
        report = worker.read_first_report()
        for url, cause, is_tls_error in report["unreachable"]:
            if is_tls_error:
                fix = "To trust your own certificate authority, set SSL_CERT_FILE to its certificate."
                raise LabError(f"no secure connection to {url}: {cause}. {fix}")
            if len(report["unreachable"]) == len(set(self._plan.listeners)):
                raise LabError(f"{worker.host.name} cannot connect to {url}: {cause}")
        return int(report["pid"])
