"""The `lab` keys that hold Envoy's own settings for reaching the limiters. Envoy validates their content."""

from typing import Annotated, Any, Literal

import yaml
from pydantic import AfterValidator, BeforeValidator

from ratelab.scenario.units import Section
from ratelab.yaml_document import dump_yaml

EnvoyMessage = Annotated[dict[str, Any], AfterValidator(lambda message: yaml.safe_load(dump_yaml(message)))]
"""A scenario's scalars are all text, so this resolves their types."""
LoadBalancingPolicy = Annotated[
    Literal["ROUND_ROBIN", "LEAST_REQUEST", "RANDOM", "RING_HASH", "MAGLEV"],
    BeforeValidator(lambda value: str(value).upper()),
]


class LimiterCluster(Section):
    health_checks: list[EnvoyMessage] | None = None
    """Envoy's active health checks, such as `[{grpc_health_check: {}, interval: 0.25s, ...}]`."""
    outlier_detection: EnvoyMessage | None = None
    """Envoy's passive health checks, such as `{consecutive_5xx: 3}`."""
    circuit_breakers: EnvoyMessage | None = None
    """Envoy's limits on connections, requests and retries. A request beyond them gets no decision."""
    lb_policy: LoadBalancingPolicy | None = None
    """How Envoy chooses a limiter."""
    common_lb_config: EnvoyMessage | None = None
    """Such as `{healthy_panic_threshold: {value: 0}}`."""
    connection_keepalive: EnvoyMessage | None = None
    """HTTP/2 keepalive, such as `{interval: 0.5s, timeout: 0.5s}`."""

    def dump_cluster_fields(self) -> dict[str, Any]:
        """The fields of Envoy's Cluster. `connection_keepalive` belongs in its `http2_protocol_options`."""
        return self.model_dump(exclude_none=True, exclude={"connection_keepalive"})
