"""The config that each proxy of a lab runs when the scenario has `envoy`, and how it differs from the user's."""

import difflib
import json
from collections.abc import Iterator
from typing import Any

from ratelab.envoy.endpoints import CERTIFICATE_PATH, build_socket_address, generate_certificate
from ratelab.envoy.observation import add_observation
from ratelab.envoy.wiring import Wiring, dump_bootstrap, list_limiter_clusters, rewire_config
from ratelab.envoy_config.config import EnvoyConfig
from ratelab.envoy_config.message import Message, build_message
from ratelab.scenario.model import Scenario
from ratelab.scenario.stack import LabSettings
from ratelab.yaml_document import dump_yaml

_EXAMPLE_PROXY = {
    "address": "127.0.0.1",
    "ports": {"listener": 10083, "admin": 9983},
    "limiters": [{"address": "127.0.0.1", "port": 8181}],
    "apis": [{"address": "127.0.0.1", "port": 8092}],
}


def build_proxy_files(scenario: Scenario, proxy: dict[str, Any]) -> dict[str, str]:
    """By path in the lab directory, the config first. `proxy` is an item of the role variable `envoy_instances`."""
    text = json.dumps(_build_proxy_config(scenario, proxy)[1], indent=1)
    return {f"{proxy['name']}.json": text} | (
        {CERTIFICATE_PATH: generate_certificate()} if CERTIFICATE_PATH in text else {}
    )


def list_changes(scenario: Scenario) -> list[str]:
    return list(dict.fromkeys(_build_proxy_config(scenario, _EXAMPLE_PROXY)[0].changes)) if scenario.envoy else []


def format_diff(scenario: Scenario) -> Iterator[str]:
    """From the static parts of the user's config, without its secrets, to the config of a local lab's first proxy."""
    versions = scenario.config.original or scenario.config.bootstrap, _build_proxy_config(scenario, _EXAMPLE_PROXY)[1]
    before, after = (dump_yaml(json.loads(json.dumps(version, sort_keys=True))).splitlines() for version in versions)
    return difflib.unified_diff(before, after, scenario.config.where.rpartition(":")[0], "envoy-a", lineterm="")


def _build_proxy_config(scenario: Scenario, proxy: dict[str, Any]) -> tuple[EnvoyConfig, Message]:
    limiters, apis = (
        [build_socket_address(item["address"], item["port"]) for item in proxy[key]] for key in ("limiters", "apis")
    )
    listener = build_socket_address(proxy["address"], proxy["ports"]["listener"])
    health_ports = [item["http_port"] for item in proxy["limiters"] if "http_port" in item]
    wiring = Wiring(listener, build_socket_address("127.0.0.1", proxy["ports"]["admin"]), limiters, apis, health_ports)
    config = rewire_config(scenario.config, wiring)
    _apply_lab_settings(config, scenario.lab, scenario.config.lab_settings)
    add_observation(config)
    return config, dump_bootstrap(config, wiring)


def _apply_lab_settings(config: EnvoyConfig, lab: LabSettings, configured: dict[str, Any]) -> None:
    """Those that differ from the config's own."""
    deny = {"default_value": {"numerator": 100 * (lab.on_failure == "closed")}}
    fields: dict[str, dict[str, Any]] = {
        "timeout": {"timeout": f"{lab.timeout:.9f}s"},
        "on_failure": {"failure_mode_deny": lab.on_failure == "closed", "failure_mode_deny_percent": deny},
        "status_on_error": {"status_on_error": {"code": lab.status_on_error}},
    }
    changed = [key for key, value in configured.items() if getattr(lab, key) != value]
    for item in config.global_filters:
        for key in changed:
            item.config.update(build_message(fields[key]))
        if lab.retry_policy:
            item.config.get_message("rate_limit_service", "grpc_service")["retry_policy"] = lab.retry_policy
    for cluster in map(config.clusters.__getitem__, list_limiter_clusters(config)):
        if not lab.limiter_cluster:
            break
        cluster.update(build_message(lab.limiter_cluster.dump_cluster_fields()))
        if keepalive := lab.limiter_cluster.connection_keepalive:
            for message in [message for message in cluster.iterate_messages() if "http2_protocol_options" in message]:
                message["http2_protocol_options"]["connection_keepalive"] = keepalive
    changed += [key for key in ("limiter_cluster", "retry_policy") if getattr(lab, key)]
    config.changes += (f"lab.{key} of the scenario overrides the config." for key in changed)
