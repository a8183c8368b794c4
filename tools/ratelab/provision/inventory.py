"""From an inventory's groups and variables to the hosts of each lab."""

import difflib
import ipaddress
import re
import socket
from collections.abc import Mapping
from typing import Any

from ratelab.errors import InputError
from ratelab.provision.topology import GROUPS, PORTS, Topology

HostVariables = Mapping[str, Any]
SPREAD_LAB_NAME = "lab"
_KNOWN_GROUPS = ("labs", *GROUPS)
_GROUP_ADVICE = "List hosts under [labs], or under each of [redis], [ratelimit], [echo] and [envoy]."


def build_topologies(groups: Mapping[str, list[str]], hostvars: Mapping[str, HostVariables]) -> dict[str, Topology]:
    """Return a topology for each lab name."""
    validate_groups(groups)
    if "labs" in groups:
        labs = {host: {group: [host] for group in GROUPS} for host in groups["labs"]}
    else:
        labs = {SPREAD_LAB_NAME: {group: list(groups.get(group, groups["envoy"][:1])) for group in GROUPS}}
    return {name: _build_topology(lab_groups, hostvars) for name, lab_groups in labs.items()}


def validate_groups(groups: Mapping[str, list[str]]) -> None:
    """Other groups are allowed, unless a name looks like a misspelling of a missing group."""
    spread_groups = [group for group in GROUPS if group in groups]
    if "labs" in groups and spread_groups:
        raise InputError("inventory", f"has both [labs] and [{spread_groups[0]}]", _GROUP_ADVICE)
    expected_groups = ("labs",) if "labs" in groups else GROUPS if spread_groups else _KNOWN_GROUPS
    missing_groups = [group for group in expected_groups if group not in groups]
    for group in groups:
        if group in _KNOWN_GROUPS:
            if not groups[group]:
                raise InputError("inventory", f"the group [{group}] is empty", "Add a host, or remove the group.")
        elif matches := difflib.get_close_matches(group.lower(), missing_groups, 1, 0.75):
            raise InputError("inventory", f"unknown group [{group}]", f"Did you mean [{matches[0]}]?")
    if required_groups := [group for group in missing_groups if group != "load"]:
        raise InputError("inventory", f"has no [{required_groups[0]}] group", _GROUP_ADVICE)


def parse_open_networks(host: str, variables: HostVariables) -> list[str]:
    """Return the networks that may reach the listeners, besides the lab's own hosts."""
    value = variables.get("ratelab_open_to") or []
    try:
        networks = re.findall(r"[^\s,]+", value) if isinstance(value, str) else value
        return [str(ipaddress.IPv4Network(str(network), strict=False)) for network in networks]
    except (ValueError, TypeError):
        raise InputError(host, f"ratelab_open_to is {value}; expected IPv4 networks, as in 10.0.0.0/8") from None


def parse_boolean(variables: HostVariables, name: str) -> bool:
    """An INI inventory yields `false` and `no` as strings."""
    value = str(variables.get(name, False)).lower()
    if value not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise InputError("inventory", f"{name} is {variables[name]}; expected true or false")
    return value in ("true", "yes", "on", "1")


def validate_role_variables(host: str, variables: HostVariables) -> None:
    """Validate the role variables that have no scenario key."""
    for name in ("envoy_binary_on_host", "redis_binary_on_host"):
        parse_boolean(variables, name)
    for name in ("envoy_concurrency", "redis_sentinel_down_after_ms", "redis_cluster_node_timeout_ms"):
        if name in variables and not re.fullmatch(r"[1-9][0-9]*", str(variables[name])):
            raise InputError(host, f"{name} is {variables[name]}; expected a positive integer")


def _build_topology(groups: dict[str, list[str]], hostvars: Mapping[str, HostVariables]) -> Topology:
    hosts = {host: hostvars[host] for host in Topology(groups).hosts}
    addresses = {host: _resolve_address(host, variables) for host, variables in hosts.items() if len(hosts) > 1}
    return Topology(groups, addresses, {host: _parse_ports(host, variables) for host, variables in hosts.items()})


def _resolve_address(host: str, variables: HostVariables) -> str:
    name = str(variables.get("ratelab_address", variables.get("ansible_host", host)))
    fix = "Set ratelab_address to the IPv4 address by which the lab's other hosts reach it."
    try:
        address = socket.gethostbyname(name)
    except (OSError, UnicodeError):
        raise InputError(host, f"{name} has no IPv4 address", fix) from None
    if ipaddress.ip_address(address).is_loopback and "ratelab_address" not in variables:
        raise InputError(host, f"{name} is a loopback address", fix)
    return address


def _parse_ports(host: str, variables: HostVariables) -> dict[str, int]:
    names = [spec.variable for specs in PORTS.values() for spec in specs.values() if spec.variable in variables]
    for name in names:
        if not (str(variables[name]).isdecimal() and 1024 <= int(variables[name]) <= 62000):
            raise InputError(host, f"{name} is {variables[name]}; expected a port from 1024 to 62000")
    return {name: int(variables[name]) for name in names}
