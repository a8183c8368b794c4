"""Gives a request a client address, in the way that a listener determines it."""

from ratelab.envoy_config.config import EntryPoint
from ratelab.scenario.traffic import TrafficClass


def assign_client_address(entry_point: EntryPoint, traffic_class: TrafficClass, address: str) -> TrafficClass:
    manager = entry_point.manager
    settings = manager.get_messages("original_ip_detection_extensions")
    extension = settings[0].get_message("typed_config") if settings else manager
    hop_count = extension.get_int("xff_num_trusted_hops")
    if manager.get_bool("use_remote_address") and not hop_count:
        return TrafficClass.model_validate(traffic_class.model_dump() | {"address": address})
    name = str(extension.get("header_name", "x-forwarded-for")).lower()
    return traffic_class.model_copy(
        update={"headers": {name: ", ".join([address] * (hop_count + 1))} | traffic_class.headers}
    )
