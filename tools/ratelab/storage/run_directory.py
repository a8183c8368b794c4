"""The files of a run directory and their schemas. Times are Unix seconds on the controller's clock."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple, Self, TypeVar

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from ratelab.errors import InputError
from ratelab.storage.baseline import Baseline

RecordT = TypeVar("RecordT", bound=BaseModel)


class TimeRange(NamedTuple):
    earliest: float
    latest: float


class ClockOffset(NamedTuple):
    """How far a clock is ahead of the controller's, in seconds."""

    offset: float
    error: float

    @property
    def minimum(self) -> float:
        return self.offset - self.error

    @property
    def maximum(self) -> float:
        return self.offset + self.error

    @classmethod
    def from_bounds(cls, first: float, second: float) -> Self:
        return cls((first + second) / 2, abs(first - second) / 2)

    @classmethod
    def from_union(cls, clocks: Iterable["ClockOffset"]) -> Self:
        bounds = [bound for clock in clocks for bound in (clock.minimum, clock.maximum)] or [0]
        return cls.from_bounds(min(bounds), max(bounds))


class ServiceRecord(BaseModel):
    name: str
    kind: str
    host: str
    port: int
    region: int = 1
    store: str = ""
    """Of a Redis: its shard, or `per-second`."""


class StepResult(BaseModel):
    number: int
    title: str
    observed: str
    expected: str
    ok: bool


class WorkerRecord(BaseModel):
    host: str
    finished: bool
    clock_error: float
    cpu_seconds: float | None


class RunManifest(BaseModel):
    """`run.json`."""

    format: Literal[1] = 1
    engine: str
    command: str
    versions: dict[str, str] = {}
    services: list[ServiceRecord] = []
    """The proxies are in the order of the listeners."""
    clocks: dict[str, ClockOffset] = {}
    """By limiter."""
    config_changes: list[str] = []
    """How the lab rewrote the user's Envoy config."""
    has_stand_ins: bool = False
    """Secrets were replaced in the stored scenario, so its keys hash to other slots than the real ones did."""
    steps: list[StepResult] = []
    start: float | None = None
    workers: list[WorkerRecord] = []
    parts: list[str] = []
    """Variants or hosts, each a run directory inside this one."""
    failures: dict[str, str] = {}
    """The error for each part that could not be run."""

    @property
    def is_external(self) -> bool:
        """The run used `--target`: nothing was reset, and other clients may share the deployment."""
        return self.engine == "external"

    @property
    def has_parts(self) -> bool:
        return bool(self.parts or self.failures)

    def get_services(self, kind: str) -> list[ServiceRecord]:
        return [service for service in self.services if service.kind == kind]


EventType = Literal["applied", "repaired", "failover", "activated", "failed"]
"""`failed` follows `applied` if the command of a fault turned out to have failed."""


class Event(BaseModel):
    """A line of `events.jsonl`."""

    type: EventType = Field(validation_alias=AliasChoices("type", "what"))
    span: TimeRange
    fault: int | None = None
    """The index in the scenario's `faults`."""
    services: list[str] = []
    slots: list[tuple[int, int]] | None = None
    """In a Redis Cluster, the first and last of each range of slots that the services' shards held."""
    error: str | None = None
    """Set if the action failed. It may have taken effect in part."""
    rolled_back: bool = False
    """After a failed activation, every limiter confirmed the previous rules."""


class EnvoyCounts(BaseModel):
    requests: int = 0
    ok: int = 0
    over_limit: int = 0
    error: int = 0
    failed_open: int = 0
    timeouts: int = 0
    retries: int = 0
    local_checked: int = 0
    local_over: int = 0
    local_refused: int = 0


class ApiCounts(BaseModel):
    requests: int
    arrivals: list[tuple[float, int]] = []


class RedisCounts(BaseModel):
    region: int
    used_memory: int
    evicted_keys: int
    commands: int = 0
    key_count: int = 0
    counters: dict[str, int] | None = None
    """The fixed-window keys. Read only while no fault is active. One Redis lists those of its whole region."""
    complete: bool = False
    """Whether `counters` has every key. Release 0.1.0 stopped at 50,000."""


class Snapshot(BaseModel):
    """A line of `counters.jsonl`. A service that did not respond is omitted."""

    span: TimeRange
    final: bool = False
    """Taken after the last response."""
    envoys: dict[str, EnvoyCounts] = {}
    apis: dict[str, ApiCounts] = {}
    stores: dict[str, RedisCounts] = {}
    fallback_decisions: dict[str, int] = {}
    limiter_calls: dict[str, int] = {}
    """By limiter. Read only if Envoy retries."""
    cpu_seconds: dict[str, float] = {}
    """By service, since it started."""
    cpu_wait_seconds: dict[str, float] = {}
    """How long each service has been runnable without a CPU, since it started."""


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.scenario = path / "scenario.yaml"
        self.history = path / "history.parquet"
        self.load = path / "load"
        self._baseline = path / "baseline.json"
        self._manifest = path / "run.json"

    @property
    def exists(self) -> bool:
        return self._manifest.exists()

    def read_manifest(self) -> RunManifest:
        try:
            return RunManifest.model_validate_json(self._manifest.read_bytes())
        except OSError:
            raise InputError(self.path, "is not a run directory", "Name one that `ratelab run` wrote.") from None
        except ValidationError:
            cause = "is corrupt, or was written by a later release"
            raise InputError(self._manifest, cause, "Upgrade ratelab, or run again.") from None

    def write_manifest(self, manifest: RunManifest) -> None:
        temporary_path = self.path / "run.json.new"
        temporary_path.write_text(manifest.model_dump_json(indent=2) + "\n")
        temporary_path.replace(self._manifest)

    def read_baseline(self) -> Baseline | None:
        try:
            return Baseline.model_validate_json(self._baseline.read_bytes()) if self._baseline.exists() else None
        except ValidationError:
            raise InputError(self._baseline, "is corrupt", "Delete it, or run again.") from None

    def write_baseline(self, baseline: Baseline) -> None:
        self._baseline.write_text(baseline.model_dump_json(indent=2) + "\n")

    def list_parts(self) -> dict[str, Path]:
        """The variants or hosts that were started."""
        paths = {name: self.path / name for name in self.read_manifest().parts}
        return {name: path for name, path in paths.items() if RunDirectory(path).exists}

    def get_access_log_path(self, proxy_name: str) -> Path:
        return self.load / f"{proxy_name}.access"

    def append_record(self, record: Event | Snapshot) -> None:
        with self._get_log_path(type(record)).open("a") as file:
            file.write(record.model_dump_json(exclude_defaults=True) + "\n")

    @cached_property
    def events(self) -> list[Event]:
        return self._read_records(Event)

    @cached_property
    def snapshots(self) -> list[Snapshot]:
        return self._read_records(Snapshot)

    def _read_records(self, model: type[RecordT]) -> list[RecordT]:
        path = self._get_log_path(model)
        # A killed run can leave a last line without its newline.
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        try:
            return [model.model_validate_json(line) for line in lines]
        except ValidationError:
            raise InputError(path, "is corrupt", "Restore it, or run again.") from None

    def _get_log_path(self, model: type[BaseModel]) -> Path:
        return self.path / ("events.jsonl" if model is Event else "counters.jsonl")
