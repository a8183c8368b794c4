"""The `lab`, `target` and `faults` sections."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from ratelab.algorithms.decision import MODE_VARIABLES, LimiterModes
from ratelab.scenario.faults import Fault as Fault
from ratelab.scenario.mitigations import EnvoyMessage, LimiterCluster
from ratelab.scenario.traffic import HeaderValue
from ratelab.scenario.units import AnyCase, Duration, Rate, Section

Count = Annotated[int, Field(ge=1)]
Timeout = Annotated[Duration, Field(ge=0.001)]
EvictionPolicy = Literal[
    "noeviction",
    "allkeys-lru",
    "allkeys-lfu",
    "allkeys-random",
    "volatile-lru",
    "volatile-lfu",
    "volatile-random",
    "volatile-ttl",
]


def _validate_error_status(code: int) -> int:
    if code not in {*range(400, 418), *range(421, 425), 426, 428, 429, 431, *range(500, 509), 510, 511}:
        raise ValueError(f"{code} is not in Envoy's StatusCode type; expected an error status such as 500 or 503")
    return code


def _validate_shard_count(count: int) -> int:
    if count == 2:
        raise ValueError("a cluster of 2 shards has no majority once one fails; expected 1, or at least 3")
    return count


class LabRedis(Section):
    server: Annotated[Literal["redis", "valkey"], AnyCase] = "redis"
    """The server that the lab installs: `redis` or `valkey`."""
    connect_timeout: Timeout | None = None
    """The limiter's timeout for connecting to Redis. The default is 1s."""
    command_timeout: Timeout | None = None
    """The limiter's timeout for a Redis command. The default is 150ms. Bundled limiter only."""
    max_in_flight: Count | None = None
    """The number of requests that may wait for Redis in one limiter. The default is 4,096. Bundled limiter only."""
    replicas: Annotated[int, Field(ge=0, le=8)] = 0
    """The number of replicas of each primary, at most 8. Without `shards`, three Sentinels monitor them."""
    shards: Annotated[int, Field(ge=1, le=16), AfterValidator(_validate_shard_count)] = 1
    """With 3 to 16, a Redis Cluster with that many primaries."""
    per_second: bool = False
    """A second Redis, `redis-per-second`, for the limits whose unit is a second."""
    maxmemory: Annotated[str, AnyCase, Field(pattern=r"^\d+(b|kb|mb|gb)?$")] | None = None
    """A size such as `2mb`. A full Redis evicts the least recently used counters, which resets their quota."""
    maxmemory_policy: Annotated[EvictionPolicy, AnyCase] | None = None
    """What a full Redis does. The default is `allkeys-lru` with `maxmemory`, and otherwise Redis's `noeviction`."""

    @property
    def is_discovered(self) -> bool:
        """Whether the limiters learn the addresses of the primaries from Sentinels or from the cluster."""
        return self.replicas > 0 or self.shards > 1


class LabSettings(Section):
    proxies: Count | None = None
    """The number of Envoys. The default is 2, or one on each `envoy` host of a multi-host lab."""
    limiters: Count | None = None
    """The number of rate limit services. The default is one on each `ratelimit` host, and one for each region."""
    regions: Annotated[int, Field(ge=1, le=8)] = 1
    """The number of regions, at most 8. Each has its own Redis. Proxies and limiters are assigned round-robin."""
    on_failure: Annotated[Literal["open", "closed"], AnyCase] = "open"
    """The failure mode. Without a decision, `open` admits the request and `closed` rejects it."""
    status_on_error: Annotated[int, AfterValidator(_validate_error_status)] = 503
    """The status of a request that fails closed. Envoy's default is 500."""
    timeout: Timeout = 0.25
    """The rate limit filter's timeout. Envoy's default of 20ms would fail open on a busy machine."""
    limiter_cluster: LimiterCluster | None = None
    """Envoy's own settings for the cluster of the limiters."""
    retry_policy: EnvoyMessage | None = None
    """The gRPC service's. `retry_back_off.max_interval` is also each attempt's timeout. A retry can count twice."""
    store: Annotated[Literal["redis", "memory"], AnyCase] = "redis"
    """`redis`, or `memory` for private counters in each limiter (bundled limiter only)."""
    fallback: bool = False
    """While Redis is unreachable, each limiter counts in its own memory. Bundled limiter only."""
    memory_entries: Count | None = None
    """The number of counters in the memory store or the fallback. The default is 100,000. Bundled limiter only."""
    key_prefix: HeaderValue = ""
    """The prefix of each Redis key."""
    limiter_env: dict[Annotated[str, Field(pattern=r"^[A-Z][A-Z0-9_]*$")], HeaderValue] = {}
    """The limiter's environment variables, except those that set its addresses, its Redis or its rule directory."""
    clock_ahead: dict[str, Duration] = {}
    """Clock offsets by limiter, such as `{ratelimit-2: 300ms}`. Bundled limiter only."""
    api_capacity: Rate | None = None
    """The rate that the echo API can serve. Requests beyond it queue."""
    relays: bool | None = None
    """A relay on every link, for `ratelab fault`. The default is true for `ratelab up` on this machine."""
    redis: LabRedis = LabRedis()

    @model_validator(mode="after")
    def _validate_topology(self) -> Self:
        topology = [
            key for key in ("replicas", "shards", "per_second") if self.redis.model_dump(exclude_defaults=True).get(key)
        ]
        if self.store == "memory" and (self.fallback or self.regions > 1 or topology):
            raise ValueError("store is memory, but fallback, regions and a Redis topology need store: redis")
        if self.regions > 1 and topology:
            raise ValueError(f"regions is {self.regions} and redis.{topology[0]} is set. Set only one")
        if min(self.proxies or self.regions, self.limiters or self.regions) < self.regions:
            raise ValueError(f"regions is {self.regions}, so proxies and limiters must be at least {self.regions}")
        return self

    @property
    def redis_prefix(self) -> str:
        return self.limiter_env.get("CACHE_KEY_PREFIX", self.key_prefix)

    @property
    def modes(self) -> LimiterModes:
        return LimiterModes(*map(self.is_enabled, MODE_VARIABLES))

    def is_enabled(self, variable: str) -> bool:
        return self.limiter_env.get(variable, "").lower() not in ("", "0", "f", "false")


class TargetSettings(Section):
    rate_limited_status: Annotated[int, Field(ge=400, le=599)] = 429
    """The status of a request that a global limit rejects."""
    local_rate_limited_status: Annotated[int, Field(ge=400, le=599)] = 429
    """The status of a request that a local limit rejects: the local filter's `status`."""
    disable_x_envoy_ratelimited_header: bool = False
    """Whether the rate limit filter omits `x-envoy-ratelimited`."""
    suppress_envoy_headers: bool = False
    """Whether the router omits `x-envoy-upstream-service-time`."""
    enable_x_ratelimit_headers: bool = False
    """Whether the rate limit filter sends `x-ratelimit-*` headers."""
