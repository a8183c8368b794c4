"""Has Envoy validate a config, and locates its complaint in the user's file."""

import json
import re
import subprocess
import tempfile
from pathlib import Path

from ratelab.envoy.binary import get_custom_envoy, get_official_envoy
from ratelab.envoy.endpoints import CERTIFICATE_PATH, generate_certificate
from ratelab.envoy.wiring import Wiring, dump_bootstrap, rewire_config
from ratelab.envoy_config.buckets import find_duplicate_descriptors
from ratelab.envoy_config.config import EnvoyConfig
from ratelab.envoy_config.message import TYPE_PREFIX, Message
from ratelab.envoy_config.unsupported import build_filter_error
from ratelab.errors import InputError
from ratelab.formatting import sanitize_text, truncate_text

OFFLINE_WIRING = Wiring({"pipe": {"path": "listener"}}, {"pipe": {"path": "admin"}}, [], [{"pipe": {"path": "api"}}])
MAX_CAUSE_LENGTH = 300
MIN_FILL_INTERVAL = 0.05
_MISSING_EXTENSION = re.compile(
    r"could not find @type '([^']+)'|registered implementation for (?:type: |name: )?'([^']+)'"
)
# The parts of Envoy's errors that describe the rewritten config, not the user's.
_NOISE = re.compile(
    r"error initializing configuration '\S+ |\S*static_resources\S*\.(?=\w+(\[\d+\])?:)"
    r"|static_resources\S*: message |\S*ValidationError\."
    r"|near \d+:\d+ \(offset \d+\): |\) has unknown fields.*|\): \{.*"
)


def validate_config(config: EnvoyConfig) -> None:
    """The config as the lab runs it. Of the parts that the lab removes, only the field names and types are checked."""
    bootstrap = dump_bootstrap(rewire_config(config, OFFLINE_WIRING), OFFLINE_WIRING)
    if config.original:  # As metadata it is parsed, but opens no file or connection.
        original = config.original | {"@type": f"{TYPE_PREFIX}envoy.config.bootstrap.v3.Bootstrap"}
        bootstrap["static_resources"]["listeners"][0]["metadata"] = {"typed_filter_metadata": {"ratelab": original}}
    with tempfile.TemporaryDirectory(prefix="ratelab-") as directory:
        command = [*build_envoy_command(bootstrap, Path(directory)), "--mode", "validate"]
        process = subprocess.run(command, cwd=directory, capture_output=True, text=True, errors="replace")
    if process.returncode:
        raise explain_rejection(config, process.stderr)


def build_envoy_command(bootstrap: Message, directory: Path) -> list[str]:
    """Also writes the files that it needs into its working `directory`."""
    (directory / "envoy.json").write_text(text := json.dumps(bootstrap))
    if CERTIFICATE_PATH in text:
        (path := directory / CERTIFICATE_PATH).parent.mkdir()
        path.write_text(generate_certificate())
    return [str(get_custom_envoy() or get_official_envoy()), "-c", "envoy.json", "-l", "error", "--log-format", "%v"]


def explain_rejection(config: EnvoyConfig, log: str) -> InputError:
    for location, label in find_duplicate_descriptors(config):
        cause = f"the local descriptor {label} is listed twice, so Envoy rejects the config"
        return InputError(location, cause, "Keep one, or give them different entries.")
    if missing := _MISSING_EXTENSION.search(log):
        name = missing[1] or missing[2]
        for item in reversed(config.list_filters()):
            if json.dumps(name) in json.dumps(item):
                return build_filter_error(
                    item, f"this Envoy lacks {name.removeprefix(TYPE_PREFIX)}. --envoy-binary runs another"
                )
    cause = _extract_cause(log)
    fix = "Regular expressions use RE2's syntax." if "perl operator" in cause else ""
    return InputError(
        _locate_culprit(config, cause), f"Envoy rejects this: {truncate_text(cause, MAX_CAUSE_LENGTH)}", fix
    )


def _extract_cause(log: str) -> str:
    text = sanitize_text(log.partition("error `")[2].partition("` initializing config")[0] or log)
    text = re.split(r"Proto constraint validation failed \(|invalid JSON in \S+ @ | \| caused by ", text)[-1]
    return _NOISE.sub("", re.sub(r"\): \w+ ?[:{].*", "", _NOISE.sub("", text))).rstrip(").")


def _locate_culprit(config: EnvoyConfig, cause: str) -> str:
    """The field that agrees best with the error, by its name and by its value."""
    words = {re.sub(r"(?<=[a-z])([A-Z])", r"_\1", word).lower() for word in re.findall(r"(\w+)(?:\[\d+\])?[:']", cause)}
    quoted = set(re.findall(r"""['"]([^'"]+)['"]""", cause))

    def score_field(message: Message, key: str) -> int:
        value = message[key]
        if key == "fill_interval" and "fill timer" in cause:
            return 3 * (message.get_seconds(key) < MIN_FILL_INTERVAL)
        if isinstance(value, Message | list):
            return 2 * (key in words) + (key in quoted)
        is_invalid = not value or str(value) in quoted or (key == "regex" and cause.rpartition(" ")[2] in value)
        return 2 * (key in words) + (key in quoted) + 3 * (is_invalid and (bool(value) or key in words))

    messages = (config.original or config.bootstrap).iterate_messages()
    scores = ((score_field(message, key), message.locate_field(key)) for message in messages for key in message)
    score, location = max(scores, key=lambda entry: entry[0])
    return location if score else config.where
