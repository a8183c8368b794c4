"""A lab runs a user's config. Each limit is verified, and fails once the lab differs from the scenario."""

import json
import re
import select
import socket
from contextlib import ExitStack

import pytest

from ratelab.analysis.analyzer import analyze_run
from ratelab.envoy.validation import validate_config
from ratelab.importer.builder import ScenarioBuilder
from ratelab.lab.location import LabLocation
from ratelab.progress import ignore_progress
from ratelab.provision.lifecycle import provision_labs, remove_labs
from ratelab.rules import xds
from ratelab.runner.experiment import run_on_lab
from ratelab.runner.plan import expand_run_id
from ratelab.scenario.loading import parse_scenario
from ratelab.storage.stored_run import open_run
from support import control_planes, production
from support.envoy import build_cluster, build_listener, build_typed_config, start_envoy
from support.envoy_config import (
    build_global_filter,
    build_header_action,
    build_rate_limit,
    build_route,
    build_rule,
    write_config,
)
from support.histories import get_details
from support.waiting import GENEROUS_TIMEOUTS, wait_until

USER_RULES = {"domain": "edge", "descriptors": [build_rule("user", "", 6)]}
XDS_RULES = {
    "@type": xds.TYPE_URL,
    "name": "edge",
    "domain": "edge",
    "descriptors": [{"key": "user", "rateLimit": {"unit": "DAY", "requestsPerUnit": 6}}],
}
DUMPS = {
    "istio": (control_planes.build_istio_dump, USER_RULES),
    "contour": (control_planes.build_contour_dump, USER_RULES),
    "gateway": (control_planes.build_gateway_dump, XDS_RULES),
}


@pytest.fixture(scope="module")
def location(tmp_path_factory):
    """One lab for all configs, so that only its proxies and its limiter restart."""
    location = LabLocation(directory=tmp_path_factory.mktemp("lab") / "lab")
    yield location
    remove_labs(location)


def derive_scenario(directory, config, *rules, overrides=()):
    paths = [write_config(directory / f"rules-{index}.yaml", document) for index, document in enumerate(rules)]
    builder = ScenarioBuilder.load_files(paths, write_config(directory / "envoy.json", config))
    assert builder.omissions == []
    total = sum(round(generated.traffic_class.weight) for generated in builder.classes.values())
    sequential = [f"traffic.requests={total}", "traffic.rate=", "traffic.timeout=60s"]
    return builder.build_scenario([*GENEROUS_TIMEOUTS, *sequential, *overrides])


def run_scenario(lab, scenario, path):
    run_on_lab(lab, expand_run_id(scenario), path, "ratelab run", ignore_progress)
    return analyze_run(open_run(path))


def lower_limits(scenario):
    """A scenario that expects less than its lab admits."""
    pattern = r"(requests_per_unit\W+|max_tokens\W+)(\d+)"
    return parse_scenario(
        re.sub(pattern, lambda match: f"{match[1]}{int(match[2]) - 1}", scenario.dump_resolved()), "lowered"
    )


def list_verdicts(result):
    return {limit.name: limit.verdict for limit in result.coverage}


def test_each_feature_of_a_production_config_is_verified(location, tmp_path):
    unusual_path = 'traffic.mix.api-items.path="//api/./x/..//items"'
    scenario = derive_scenario(tmp_path, production.build_config(), *production.build_rules(), overrides=[unusual_path])
    with provision_labs(scenario, location) as fleet:
        result = run_scenario(fleet.labs[0], scenario, tmp_path / "run")
        broken = run_scenario(fleet.labs[0], lower_limits(scenario), tmp_path / "broken")
    assert (result.verdict, list(list_verdicts(result).values())) == ("pass", ["pass"] * 19), get_details(result)
    allowed = {name: counts.allowed for name, counts in result.classes.items()}
    two_clients = dict.fromkeys(["sub", "tenant", "organization", "app-override", "first", "stage-second"], 8)
    one_client = dict.fromkeys(["grpc", "api-items", "remote-address", "peer-remote-address"], 4)
    assert (
        allowed.items() >= (two_clients | one_client | {"cost": 40, "daily": 20, "local-listener-inherited": 8}).items()
    )
    assert (broken.verdict, list_verdicts(broken)) == ("fail", dict.fromkeys(list_verdicts(result), "fail"))


@pytest.mark.parametrize("name", DUMPS)
def test_a_control_planes_dump_is_verified(name, location, tmp_path):
    build_dump, rules = DUMPS[name]
    scenario = derive_scenario(tmp_path, build_dump(), rules)
    with provision_labs(scenario, location) as fleet:
        result = run_scenario(fleet.labs[0], scenario, tmp_path / "run")
        broken = run_scenario(fleet.labs[0], lower_limits(scenario), tmp_path / "broken")
    assert (result.verdict, result.totals.allowed, broken.verdict) == ("pass", 12, "fail"), get_details(result)
    assert "The lab's limiters serve the cluster limiter, without TLS." in result.config_changes
    stored = b"".join(path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())
    assert (b"zq9" in stored, b"PRIVATE KEY" in stored) == (False, False)


class Canaries(ExitStack):
    """Sockets that nothing may reach, and a directory in which nothing may be written."""

    def __init__(self, directory):
        super().__init__()
        self.directory, self.sockets = directory, {}
        directory.mkdir()

    def open_port(self, name, socket_type=socket.SOCK_STREAM):
        self.sockets[name] = canary = self.enter_context(socket.socket(type=socket_type))
        canary.bind(("127.0.0.1", 0))
        if socket_type == socket.SOCK_STREAM:
            canary.listen()
        return canary.getsockname()[1]

    def list_touched(self):
        readable, _, _ = select.select(list(self.sockets.values()), [], [], 0)
        return {name for name, canary in self.sockets.items() if canary in readable} | {
            path.name for path in self.directory.iterdir()
        }


def build_canary_resources(canaries):
    def build_file_log(name):
        config = build_typed_config("access_loggers.file.v3.FileAccessLog", path=str(canaries.directory / name))
        return {"name": "file", "typed_config": config}

    def build_checked_cluster(name, **fields):
        check = {
            "timeout": "0.1s",
            "interval": "0.1s",
            "unhealthy_threshold": 1,
            "healthy_threshold": 1,
            "tcp_health_check": {},
        }
        check["event_log_path"] = str(canaries.directory / f"{name}.events")
        return build_cluster(name, canaries.open_port(name), health_checks=[check], **fields)

    resolver = {"socket_address": {"address": "127.0.0.1", "port_value": canaries.open_port("dns", socket.SOCK_DGRAM)}}
    resolver_config = build_typed_config(
        "network.dns_resolver.cares.v3.CaresDnsResolverConfig",
        resolvers=[resolver],
        query_timeout_seconds=1,
        query_tries=1,
    )
    named = build_cluster(
        "named",
        80,
        type="STRICT_DNS",
        wait_for_warm_on_init=False,
        typed_dns_resolver_config={"name": "cares", "typed_config": resolver_config},
    )
    named = json.loads(json.dumps(named).replace('"127.0.0.1", "port_value": 80}', '"api.invalid", "port_value": 80}'))
    collector = {"google_grpc": {"target_uri": f"127.0.0.1:{canaries.open_port('collector')}", "stat_prefix": "logs"}}
    remote_log = build_typed_config(
        "access_loggers.grpc.v3.HttpGrpcAccessLogConfig", common_config={"log_name": "edge", "grpc_service": collector}
    )
    jwks = {
        "http_uri": {"uri": "http://idp.invalid/keys", "cluster": "idp", "timeout": "0.1s"},
        "async_fetch": {"fast_listener": True},
    }
    jwt = production.build_filter("jwt", "jwt_authn.v3.JwtAuthentication", providers={"idp": {"remote_jwks": jwks}})
    route = build_route("/", build_rate_limit(build_header_action("x-user", "user")))
    route["request_headers_to_add"] = [{"header": {"key": "authorization", "value": "Bearer zq9-upstream"}}]
    logs = [build_file_log("access.log"), {"name": "remote", "typed_config": remote_log}]
    listener = build_listener([route], (jwt, build_global_filter("edge", timeout="0.1s")), access_log=logs)
    clusters = [build_checked_cluster("echo"), build_checked_cluster("limiter", http2_protocol_options={}), named]
    return listener, [*clusters, build_cluster("idp", canaries.open_port("idp"))]


def test_lab_reaches_no_address_and_writes_no_path_of_the_config(location, tmp_path):
    with Canaries(tmp_path / "canaries") as canaries:
        listener, clusters = build_canary_resources(canaries)
        statsd = {
            "socket_address": {"address": "127.0.0.1", "port_value": canaries.open_port("statsd", socket.SOCK_DGRAM)}
        }
        sink = {
            "name": "statsd",
            "typed_config": {"@type": "type.googleapis.com/envoy.config.metrics.v3.StatsdSink", "address": statsd},
        }
        settings = {"stats_sinks": [sink], "stats_flush_interval": "0.1s"}
        config = settings | {"static_resources": {"listeners": [listener], "clusters": clusters}}
        scenario = derive_scenario(tmp_path, config, USER_RULES)
        validate_config(scenario.config)
        with provision_labs(scenario, location) as fleet:
            result = run_scenario(fleet.labs[0], scenario, tmp_path / "run")
        assert (result.verdict, canaries.list_touched()) == ("pass", set()), get_details(result)
        rewritten = (tmp_path / "run/configs/envoy-a.json").read_text()
        assert ("tcp_health_check" in rewritten, "zq9" in rewritten + (tmp_path / "run/scenario.yaml").read_text()) == (
            True,
            False,
        )

        with start_envoy(
            listener, clusters=clusters, **settings
        ) as envoy:  # The same config, as it is, touches them all.
            socket.create_connection(("127.0.0.1", envoy.ports[0])).sendall(b"GET / HTTP/1.1\r\nhost: a\r\n\r\n")
            wait_until(
                lambda: canaries.list_touched() == {*canaries.sockets, "access.log", "echo.events", "limiter.events"}
            )
