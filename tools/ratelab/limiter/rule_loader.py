"""Loads the rules from files or from an xDS server, and reloads them when they change."""

import asyncio
import glob
import logging
import time
from collections.abc import Callable
from pathlib import Path

from ratelab.errors import InputError
from ratelab.limiter.settings import RuleSettings
from ratelab.rules import RuleSet, load_rules
from ratelab.rules.files import is_backup_file, list_rule_files

POLL_INTERVAL = 0.08
DEBOUNCE_INTERVAL = 0.02  # avoids reading a partially written file

log = logging.getLogger(__name__)


def load_required_rules(paths: list[Path], settings: RuleSettings) -> RuleSet:
    ruleset = load_rules(paths, settings.merge_domains, settings.calendar_months)
    if not ruleset.domains:
        raise InputError(paths[0], "holds no rule file, so nothing would be limited", "Add one.")
    return ruleset


class RuleLoader:
    def __init__(self, settings: RuleSettings) -> None:
        self._settings = settings
        self.ruleset, self.digest, self.loaded_at = RuleSet([]), "", 0.0
        self.error: str | None = None  # why the last load failed
        self.success_count = self.error_count = 0
        if not settings.xds:
            self._last_fingerprint = self._compute_fingerprint()
            try:
                self._activate_rules(self._load_files())
            except InputError as error:
                if not settings.are_optional:
                    raise
                self._record_error(error)

    async def watch_rules(self, on_change: Callable[[], None]) -> None:
        async def reload_rules(load: Callable[[], RuleSet]) -> str | None:
            """Returns the error, if the rules are rejected."""
            try:
                ruleset = await asyncio.to_thread(load)
                await asyncio.to_thread(lambda: ruleset.digest)
            except InputError as error:
                self._record_error(error)
            else:
                self._activate_rules(ruleset)
                on_change()
            return self.error

        if self._settings.xds:
            from ratelab.limiter import xds_client  # slow to import, and rarely used

            await xds_client.watch_server(self._settings.xds, self._settings, reload_rules)
        while True:
            await asyncio.sleep(POLL_INTERVAL)
            if (fingerprint := self._compute_fingerprint()) != self._last_fingerprint:
                await asyncio.sleep(DEBOUNCE_INTERVAL)
                if self._compute_fingerprint() == fingerprint:
                    self._last_fingerprint = fingerprint
                    await reload_rules(self._load_files)

    def _activate_rules(self, ruleset: RuleSet) -> None:
        self.ruleset, self.digest, self.loaded_at, self.error = ruleset, ruleset.digest, time.time(), None
        self.success_count += 1
        log.info("Loaded %d rules", len(ruleset.rules))

    def _record_error(self, error: InputError) -> None:
        self.error, self.error_count = str(error), self.error_count + 1
        log.error("Error loading new configuration, so the old rules stay: %s", error)

    def _list_paths(self) -> list[Path]:
        """The directory `config`. With RUNTIME_WATCH_ROOT, upstream also loads its siblings such as `config.yaml`."""
        directory = self._settings.directory
        siblings = directory.parent.glob(f"{glob.escape(directory.name)}.*") if self._settings.includes_siblings else ()
        paths = sorted(path for path in siblings if not is_backup_file(path))
        return [directory, *paths] if not paths or directory.exists() else paths

    def _load_files(self) -> RuleSet:
        return load_required_rules(self._list_paths(), self._settings)

    def _compute_fingerprint(self) -> object:
        try:
            stats = {file: file.stat() for path in self._list_paths() for file in list_rule_files(path)}
        except (OSError, InputError) as error:
            return str(error)
        return {file: (stat.st_ino, stat.st_ctime_ns, stat.st_size) for file, stat in stats.items()}
