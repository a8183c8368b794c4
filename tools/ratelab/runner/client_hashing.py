"""Keeps the client values of recorded traffic out of a run directory."""

import re
from collections import defaultdict
from functools import cache
from pathlib import Path

from ratelab.envoy.capture import Capture
from ratelab.errors import InputError
from ratelab.logs.pseudonyms import Pseudonymizer
from ratelab.runner.recorder import Recorder
from ratelab.scenario.credentials import list_actions, list_descriptor_values
from ratelab.scenario.model import Scenario
from ratelab.storage.run_directory import RunManifest, Snapshot

_MIN_SCRUBBED_LENGTH = 4


class ClientHasher:
    """Replaces each descriptor value with a hash that matches the same rules. A value that the setup names stays."""

    def __init__(self, scenario: Scenario, capture: Capture) -> None:
        self._pseudonymizer, self._prefix = Pseudonymizer(), scenario.lab.redis_prefix
        self._named = {(action.key, action.constant) for action in list_actions(scenario)}
        self._patterns = defaultdict[str, dict[str, re.Pattern[str]]](dict)
        for key, value in list_descriptor_values(scenario):
            self._named.add((key, value))
            if "*" in value:
                self._patterns[key][value] = re.compile(".*".join(map(re.escape, value.split("*"))), re.DOTALL)
        self._replacements: dict[str, str] = {}
        self.capture = capture.map_values(cache(self._hash_value))
        pairs = zip(capture.iterate_requests(), self.capture.iterate_requests(), strict=True)
        descriptors = {pair for old, new in pairs for pair in zip(old.descriptors, new.descriptors, strict=True)}
        self._stems: dict[str, str] = {}
        for ruleset in scenario.rulesets:
            for pair in descriptors:
                old, new = (ruleset.match(item.domain, item.entries, item.override) for item in pair)
                if old and new:
                    self._stems[self._prefix + old.key_stem] = self._prefix + new.key_stem

    def hash_redis_key(self, key: str) -> str:
        """A key that no recorded request explains is hashed whole."""
        for separator in reversed(list(re.finditer("_", key))):
            if stem := self._stems.get(key[: separator.end()]):
                return stem + key[separator.end() :]
        return self._pseudonymizer.hash_value(key)

    def scrub_text(self, text: str) -> str:
        import polars as pl  # Importing it earlier would delay the start of every run.

        return str(pl.Series([text]).str.replace_many(self._replacements, leftmost=True).item())

    def _hash_value(self, key: str, value: str) -> str:
        if (key, value) in self._named or not value:
            return value
        patterns, digest = self._patterns[key], self._pseudonymizer.hash_value(value)
        matching = [text for text, pattern in patterns.items() if pattern.fullmatch(value)]
        candidates = [text.replace("*", digest) for text in matching or ["*"]]
        # Patterns such as `a*` and `*z` need the parts of several.
        candidates += [first + "".join(candidates) + last for first in candidates for last in candidates]
        for candidate in candidates:
            if matching == [text for text, pattern in patterns.items() if pattern.fullmatch(candidate)]:
                if len(value) >= _MIN_SCRUBBED_LENGTH:
                    self._replacements[value] = candidate
                return candidate
        raise InputError(
            key, "no hash of a value matches the same wildcards", "To store the values, add --show-clients."
        )


class HashingRecorder(Recorder):
    """A locustfile's clients are known only after the load, so its snapshots wait in memory until `set_traffic`."""

    def __init__(self, path: Path, scenario: Scenario, manifest: RunManifest) -> None:
        self._hasher: ClientHasher | None = None
        self._pending: list[Snapshot] = []
        self._is_hashing = not scenario.traffic.show_clients
        manifest.has_stand_ins = self._is_hashing
        super().__init__(path, self._hash_scenario(scenario), manifest)

    def set_traffic(self, scenario: Scenario) -> None:
        """Replace the stored scenario and capture."""
        Recorder(self.directory.path, self._hash_scenario(scenario), self.manifest)
        while self._pending:
            snapshot = self._pending.pop(0)
            self.append_snapshot(snapshot, snapshot.final)

    def write_file(self, relative_path: str | Path, text: str) -> None:
        if self._is_hashing and str(relative_path).startswith("logs/"):
            text = self._hasher.scrub_text(text) if self._hasher else ""
        super().write_file(relative_path, text)

    def append_snapshot(self, snapshot: Snapshot, final: bool = False) -> None:
        if self._is_hashing and not self._hasher:
            snapshot.final = final
            self._pending.append(snapshot)
            return
        for store in snapshot.stores.values():
            if store.counters and self._hasher:
                store.counters = {self._hasher.hash_redis_key(key): value for key, value in store.counters.items()}
        super().append_snapshot(snapshot, final)

    def _hash_scenario(self, scenario: Scenario) -> Scenario:
        if not (self._is_hashing and (load := scenario.traffic.recorded_load)):
            return scenario
        self._hasher = ClientHasher(scenario, load.capture)
        traffic = scenario.traffic.replace_load(load._replace(capture=self._hasher.capture))
        return scenario.model_copy(update={"traffic": traffic})


def create_recorder(path: Path, scenario: Scenario, manifest: RunManifest) -> Recorder:
    return (HashingRecorder if scenario.traffic.is_recorded else Recorder)(path, scenario, manifest)
