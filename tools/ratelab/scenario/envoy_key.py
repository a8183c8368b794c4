"""Reads a scenario's `envoy` key, and takes the defaults of other settings from that config."""

from functools import lru_cache
from pathlib import Path
from typing import Any, cast

from ratelab.envoy_config.config import EnvoyConfig
from ratelab.envoy_config.message import Message
from ratelab.envoy_config.sources import load_envoy_config
from ratelab.envoy_config.unsupported import reject_unsupported_listeners
from ratelab.errors import InputError
from ratelab.scenario.model import Scenario
from ratelab.scenario.overrides import build_node, build_text
from ratelab.scenario.traffic import Jwt, TrafficClass
from ratelab.yaml_document import Map, Seq, Text, split_location, suggest_alternative


def resolve_envoy_key(root: Map) -> None:
    """Replace a path, or the JSON of a stored scenario, with the config."""
    source: Any = root.pop("envoy", None)
    if source is None or (isinstance(source, Text) and source.null):
        return
    config = source if isinstance(source, EnvoyConfig) else _read_config(source)
    if names := root.get("drop_filters"):
        config = config.drop_filters(list(map(str, names if isinstance(names, Seq) else [names])), names.where)
        root.pop("drop_filters")
    reject_unsupported_listeners(config)
    root[build_text("envoy", config.where)] = cast(Map, config)
    lab = config.lab_settings | ({"timeout": f"{config.lab_settings['timeout']:.9f}s"} if config.lab_settings else {})
    for section, defaults in {"lab": lab, "target": config.target_settings}.items():
        if isinstance(node := root.get(section), Text | None) and (node is None or node.null):
            node = build_node({}, config.where)
        if isinstance(node, Map):
            root[build_text(section, node.where)] = build_node(defaults | node, node.where)


def complete_traffic(scenario: Scenario) -> Scenario:
    """Validate the keys of each class that refer to the config, and fill in the issuer and audience of its token."""
    mix = {}
    for name, traffic_class in scenario.traffic.mix.items():
        keys = [key for key in ("jwt", "auth", "address", "listener") if getattr(traffic_class, key)]
        location = scenario.locate_setting("traffic", "mix", name, *keys[:1])
        if keys and not scenario.envoy:
            raise InputError(location, f"traffic.mix.{name}.{keys[0]} needs your own Envoy config", "Set envoy: FILE.")
        if keys:
            mix[name] = complete_class(scenario.config, traffic_class, location)
    return scenario.replace_mix(scenario.traffic.mix | mix) if mix else scenario


def complete_class(config: EnvoyConfig, traffic_class: TrafficClass, location: str) -> TrafficClass:
    entry_points = {entry_point.name: entry_point for entry_point in config.entry_points}
    if (listener := traffic_class.listener) and listener not in entry_points:
        raise InputError(
            location, f"the config has no listener {listener}", suggest_alternative(listener, entry_points)
        )
    if not (jwt := traffic_class.jwt):
        return traffic_class
    providers: dict[str, Message] = {}
    for entry_point in [entry_points[listener]] if listener else config.entry_points:
        for authentication in entry_point.find_filters(".JwtAuthentication"):
            providers = authentication.get_message("providers") | providers
    if (provider := providers.get(jwt.provider or next(iter(providers), ""))) is None:
        fix = suggest_alternative(jwt.provider or "", providers) or "Remove jwt."
        raise InputError(location, f"no jwt_authn filter has the provider {jwt.provider or 'for this token'}", fix)
    defaults = {"iss": provider.get("issuer"), "aud": next(iter(provider.get_list("audiences")), None)}
    claims = {claim: value for claim, value in defaults.items() if value} | jwt.claims
    return traffic_class.model_copy(update={"jwt": Jwt(claims=claims, provider=jwt.provider)})


def _read_config(node: Text | Seq | Map) -> EnvoyConfig:
    if not isinstance(node, Text):
        raise InputError(node.where, "envoy is not text; expected the path of an Envoy config")
    if node.startswith("{"):
        return EnvoyConfig.parse_json(node, node.where)
    path = Path(split_location(node.where)[0]).parent / Path(node).expanduser()
    return _load_config_once(path.absolute(), path, path.stat().st_mtime_ns if path.is_file() else 0)


@lru_cache(maxsize=4)
def _load_config_once(absolute_path: Path, path: Path, modification_time: int) -> EnvoyConfig:
    """Each variant resolves the scenario again."""
    return load_envoy_config(path)
