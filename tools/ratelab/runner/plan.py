"""Loads and validates what a run executes, before any lab is provisioned or any request is sent."""

import os
import secrets
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from ratelab.envoy.capture import capture_traffic
from ratelab.errors import InputError
from ratelab.lab.location import LabLocation
from ratelab.runner.recorded_traffic import prepare_traffic
from ratelab.runner.secrets import SecretRedactor, get_variable_name
from ratelab.runner.seeding import validate_seeds
from ratelab.scenario.engine import validate_scenario
from ratelab.scenario.load_plan import validate_spread
from ratelab.scenario.loading import DEFAULT_SCENARIO, build_variants, load_scenario
from ratelab.scenario.model import Scenario
from ratelab.scenario.traffic import STUB_KEYS, Secret
from ratelab.tutorial import find_incompatibility

_LAB_ONLY_SECTIONS = ("steps", "activate", "variants")
_PROVISIONING_KEYS = {"proxies", "limiters", "memory_entries", "clock_ahead", "api_capacity", "redis"}


@dataclass(frozen=True)
class RunPlan:
    scenario: Scenario
    variants: dict[str, Scenario]
    command: str
    """The command line that repeats the run."""
    notes: list[str] = field(default_factory=list)

    @property
    def scenarios(self) -> list[Scenario]:
        """The scenarios that run."""
        return list(self.variants.values()) or [self.scenario]

    @classmethod
    def build_for_lab(cls, scenario: Scenario, location: LabLocation, command: str) -> Self:
        """Validates every variant now, so that none stops the run later."""
        notes: list[str] = []
        variants = {
            name: prepare_traffic(expand_run_id(value), notes) for name, value in build_variants(scenario).items()
        }
        scenario = expand_run_id(scenario)
        plan = cls(scenario if variants else prepare_traffic(scenario, notes), variants, command, notes)
        for variant in plan.scenarios:
            validate_scenario(variant, location.engine, is_local=location.inventory is None)
            capture_traffic(variant)
            validate_seeds(variant)
            SecretRedactor(variant)
        causes = {find_incompatibility(variant) for variant in plan.scenarios if variant.steps}
        plan.notes.extend(f"The eight steps are skipped, since this lab has {cause}." for cause in causes if cause)
        return plan

    @classmethod
    def build_for_target(
        cls, scenario: Scenario, listener_count: int, headers: Mapping[str, str], command: str
    ) -> Self:
        """`headers` are added to every request, as secrets."""
        if sections := [section for section in _LAB_ONLY_SECTIONS if getattr(scenario, section)]:
            sections[:0] = ["faults"] if any(not fault.run for fault in scenario.faults) else []
            cause = f"--target changes nothing in a deployment, so it cannot run the scenario's {', '.join(sections)}"
            flags = " ".join(f"--set {section}=" for section in sections)
            raise InputError(scenario.locate_setting(sections[0]), cause, f"To send only the traffic, add: {flags}")
        for name, traffic_class in scenario.traffic.mix.items():
            for key in (key for key in STUB_KEYS if getattr(traffic_class, key)):
                location = scenario.locate_setting("traffic", "mix", name, key)
                raise InputError(
                    location, f"traffic.mix.{name}.{key} works only in a lab", "Send real credentials as headers."
                )
        header_secrets = {name: Secret(env=get_variable_name(name)) for name in headers}
        for name, secret in header_secrets.items():
            os.environ[secret.env] = headers[name]
            command += f""" -H {shlex.quote(f"{name}: ")}"${secret.env}\""""
        mix = {
            name: traffic_class.model_copy(update={"headers": traffic_class.headers | header_secrets, "address": None})
            for name, traffic_class in scenario.traffic.mix.items()
        }
        notes: list[str] = []
        plan = cls(prepare_traffic(expand_run_id(scenario.replace_mix(mix)), notes, header_secrets), {}, command, notes)
        validate_scenario(plan.scenario, "bundled", is_lab=False)
        validate_spread(scenario.traffic, listener_count)
        if unused_keys := scenario.lab.model_dump(include=_PROVISIONING_KEYS, exclude_defaults=True):
            plan.notes.append(
                f"--target provisions no lab, so these keys of lab do not apply: {', '.join(unused_keys)}."
            )
        return plan


def load_run_scenario(source: str | Path | None, overrides: Sequence[str], is_target: bool) -> Scenario:
    """Without a `source`, a target gets only the default scenario's traffic."""
    removals = [f"{section}=" for section in ("faults", *_LAB_ONLY_SECTIONS)] if is_target and not source else []
    return load_scenario(source or DEFAULT_SCENARIO, [*removals, *overrides])


def expand_run_id(scenario: Scenario) -> Scenario:
    """Replace `{run}` with a new random value."""
    run_id = secrets.token_hex(4)
    return scenario.replace_mix({name: value.expand_run_id(run_id) for name, value in scenario.traffic.mix.items()})
