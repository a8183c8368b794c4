"""Prepares a scenario whose traffic is an access log or a locustfile."""

from collections.abc import Mapping
from pathlib import Path

from ratelab.errors import InputError
from ratelab.scenario.loading import list_bundled_scenarios
from ratelab.scenario.model import Scenario
from ratelab.scenario.traffic import Secret, TrafficClass
from ratelab.yaml_document import split_location


def prepare_traffic(
    scenario: Scenario, notes: list[str], target_headers: Mapping[str, Secret] | None = None
) -> Scenario:
    """Appends to `notes`. `target_headers` is None in a lab."""
    traffic = scenario.traffic
    if not traffic.is_recorded:
        return scenario
    # These are about the traffic that is being replaced.
    scenario = scenario.model_copy(update={"left_out": {}, "steps": False})
    if Path(split_location(scenario.locate_setting("expect"))[0]) in list_bundled_scenarios().values():
        scenario = scenario.model_copy(update={"expect": type(scenario.expect)()})
    if traffic.replay:
        from ratelab.runner.replay import load_replay  # Importing Polars delays the start of other runs.

        scenario, replay_notes = load_replay(scenario, target_headers)
        notes += (note for note in replay_notes if note not in notes)
        return scenario
    if not Path(traffic.locustfile or "").is_file():
        raise InputError(traffic.locustfile, "is not a file", "Name a locustfile.")
    if scenario.expect.classes:
        notes.append("expect.classes is ignored, because the classes of a locustfile are known only after its load.")
    settings = {
        "mix": {"locustfile": TrafficClass()},
        "duration": traffic.seconds,
        "rate": None,
        "ramp_to": None,
        "requests": None,
    }
    expect = scenario.expect.model_copy(update={"classes": {}})
    return scenario.model_copy(update={"traffic": traffic.replace_load(None, **settings), "expect": expect})
